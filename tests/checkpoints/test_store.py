import itertools
import json
import resource
import shutil
import signal

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from launcher import after_step
from launcher.checkpoints import manifest
from launcher.checkpoints.reader import Reader
from launcher.checkpoints.tensorfile import Entry, write_model
from launcher.distributed.shard import Order, Shard
from launcher.training.checkpointing.export import write_weights
from tests import recipes
from tests.support.results import assert_identical

pytestmark = pytest.mark.slow

LINE = ["recipe=line", "train.steps=6", "train.batch_size=4", "checkpoint.every=2"]


def test_latest_and_the_best_checkpoints_are_kept(train):
    # The rate grows until the loss does too.
    arguments = ["optimizer=sgd", "optimizer.lr=3", "scheduler.warmup_steps=12", "train.steps=12"]
    run = train(*LINE, *arguments, "train.clip_norm=null", "train.eval_every=1")
    losses = [float("inf") if loss is None else loss for loss in run.column("eval_loss")]
    best = 1 + losses.index(min(losses))
    assert best < 10
    assert run.checkpoints == [f"step-{step:06d}" for step in (best, 10, 12)]


def test_every_minutes_saves_on_a_timer(train):
    arguments = ["checkpoint.every=null", "checkpoint.every_minutes=1e-9", "checkpoint.keep=3"]
    run = train(*LINE, *arguments, ranks=2)
    assert run.checkpoints == ["step-000004", "step-000005", "step-000006"]


@pytest.mark.parametrize("strategy", ["ddp", "colossalai"])
def test_ranks_write_equal_shards_and_nothing_is_pickled(train, strategy):
    run = train(
        "recipe=stack", "+recipe.width=64", "train.steps=1", f"strategy={strategy}", ranks=2
    )
    folder = run.path / "checkpoints" / "step-000001"
    files = ["manifest.json", "rank-00000.safetensors", "rank-00001.safetensors"]
    assert sorted(path.name for path in folder.iterdir()) == files
    sizes = [sum(map(torch.numel, load_file(folder / name).values())) for name in files[1:]]
    assert sum(sizes) == 3 * run.record["parameters"] and min(sizes) > 0.45 * sum(sizes)


class PartlyFrozen(recipes.Stack):
    def model(self):
        model = super().model()
        self.first = next(name for name, _ in model.named_parameters())
        model.get_parameter(self.first).requires_grad_(False)
        return model


class Teaching(PartlyFrozen):
    @after_step
    def write(self, model):
        model.get_parameter(self.first).add_(self.step == 3)


@pytest.mark.matrix(but=["PartlyFrozen*ddp", "Teaching*colossalai"])
@pytest.mark.parametrize("strategy", ["ddp", "colossalai"])
@pytest.mark.parametrize(("recipe", "copies"), [(PartlyFrozen, 1), (Teaching, 2)])
def test_frozen_weights_are_written_again_only_if_they_change(
    train, tmp_path, strategy, recipe, copies
):
    settings = ["recipe=stack", f"recipe._target_={__name__}.{recipe.__name__}", *LINE[1:]]
    settings += [f"strategy={strategy}", "checkpoint.keep=9"]
    run = train(*settings, ranks=2, resume=train(*settings, ranks=2, stop_after=4))
    files = list(run.path.glob("checkpoints/*/frozen-00000.safetensors"))
    assert len(files) == 3 and len({file.stat().st_ino for file in files}) == copies

    expected, moved = run.weights, tmp_path / "elsewhere"
    shutil.copytree(run.path / "checkpoints/step-000004", moved)
    shutil.rmtree(run.path)
    assert_identical(train(*settings, f"checkpoint.load='{moved}'", ranks=2).weights, expected)


def test_large_export_is_sharded_into_files_with_an_index(train, tmp_path):
    run = train("recipe=tangle", "train.steps=1", ranks=2)
    folder = run.path / "checkpoints" / "step-000001"
    write_weights(Reader(folder, manifest.read(folder)), tmp_path, file_bytes=500)
    index = json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"]
    assert len(set(index.values())) > 2
    weights = {name: load_file(tmp_path / file)[name] for name, file in index.items()}
    assert_identical(weights, run.weights)


@pytest.mark.matrix(but=["one-bit"])
@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("rank-00001.safetensors", lambda data: data[:-1]),
        ("rank-00000.safetensors", lambda data: data[:-1] + bytes([data[-1] ^ 1])),
        ("manifest.json", lambda data: data.replace(b'"updates": 6', b'"updates": 5')),
        ("manifest.json", lambda data: b""),
    ],
    ids=["truncated", "one-bit", "edited", "empty"],
)
def test_corrupt_checkpoint_warns_and_falls_back_to_the_previous_one(cli, name, damage):
    common = [*LINE, "hardware.devices=2", "scheduler=constant"]
    run = cli.train("run", *common)
    file = run.path / "checkpoints" / "step-000006" / name
    file.write_bytes(damage(file.read_bytes()))
    result = cli("resume", "run", "train.steps=8").expect(0)
    assert f"warning: {file}" in result.out and "step-000004 is used" in result.out
    assert_identical(run.weights, cli.train("whole", *common, "train.steps=8").weights)


def small_disk():
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))


def test_full_disk_fails_clearly_and_keeps_the_previous_checkpoint(cli):
    run = cli.train("run", *LINE, "+recipe.width=9000", "hardware.devices=2", "checkpoint.keep=1")
    result = cli("resume", "run", "train.steps=8", prepare=small_disk).expect(1)
    assert "step-000008 could not be written" in result.err and "Traceback" not in result.err
    assert [path.name for path in (run.path / "checkpoints").iterdir()] == ["step-000006"]
    assert "warning" not in cli("resume", "run").expect(0).out


@pytest.mark.cpu_only
def test_newer_checkpoint_format_asks_for_an_upgrade(cli):
    run = cli.train("run", *LINE)
    file = run.path / "checkpoints" / "step-000006" / "manifest.json"
    file.write_text(json.dumps({**json.loads(file.read_text()), "format": 99}))
    cli("resume", "run", "train.steps=8").refused("format 99", "Upgrade")


@given(st.data())
def test_reader_reshards_between_any_slices_and_element_orders(tmp_path_factory, data):
    whole, folder = torch.arange(6 * 12.0).view(6, 12), tmp_path_factory.mktemp("ordered")
    orders = st.sampled_from([None, Order(6, 2), Order(6, 3), Order(3, 2), Order(2, 4)])
    stored, wanted = data.draw(orders), data.draw(orders)
    cuts = [0, *sorted(data.draw(st.sets(st.integers(1, 71), max_size=4))), 72]
    pieces = []
    for start, end in itertools.pairwise(cuts):
        flat = (stored.apply(whole) if stored else whole).flatten()
        save_file({"w": flat[start:end].clone()}, folder / str(start))
        pieces.append({"file": str(start), "start": start, "size": end - start})
    entry = {"shape": [6, 12], "dtype": "float32", "pieces": pieces}
    reader = Reader(folder, {"tensors": {"w": entry | ({"order": stored} if stored else {})}})
    assert torch.equal(reader.read("w"), whole)

    length = 72 // (wanted.parts if wanted else 1)
    start = data.draw(st.integers(0, 71))
    size = data.draw(st.integers(0, length - start % length))
    got, expected = (Shard("w", start, size, torch.empty(size), order=wanted) for _ in range(2))
    reader.fill(got, "w")
    expected.copy_from(whole)
    assert torch.equal(got.values, expected.values)


def test_export_removes_stale_shards_of_an_earlier_export(tmp_path):
    entries = {name: Entry(torch.float32, [8], lambda: [torch.ones(8)]) for name in "abc"}
    (tmp_path / "model-notes.safetensors").touch()
    for file_bytes, count in ((32, 3), (64, 2), (96, 1), (32, 3)):
        write_model(tmp_path, entries, file_bytes=file_bytes)
        parts = [f"model-{n + 1:05d}-of-{count:05d}.safetensors" for n in range(count)]
        written = [*parts, "model.safetensors.index.json"] if count > 1 else ["model.safetensors"]
        assert {path.name for path in tmp_path.iterdir()} == {*written, "model-notes.safetensors"}
