"""Checkpoints that are kept for good, what `export` makes of them, and cool-downs from them."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import TensorDataset

import launcher
from launcher import Recipe, Refusal, after_step
from launcher.checkpoints.torch_file import has_unread, load_torch_file
from tests.recipes import randomise
from tests.support.cells import engines, over
from tests.support.results import assert_identical, update_error

pytestmark = pytest.mark.slow


class Cooled(Recipe):
    def __init__(self, first=0, size=12):
        self.first, self.size, self.updates = first, size, 0

    def model(self):
        layers = [
            nn.Linear(2, 4),
            nn.Tanh(),
            nn.Linear(4, 4).requires_grad_(False),
            nn.Linear(4, 1),
        ]
        return randomise(nn.Sequential(*layers))

    def train_data(self):
        x = torch.arange(self.first, self.first + 2.0 * self.size).view(-1, 2).sin()
        return TensorDataset(x, x.prod(1, keepdim=True))

    eval_data = train_data

    def loss(self, model, batch):
        return (model(batch[0]) - batch[1]).square().mean()

    @after_step
    def count(self, model):
        self.updates += 1

    def export(self, model, folder):
        own = {"updates": self.updates, "step": self.step, "bias": model[3].bias.item()}
        (folder / "own.json").write_text(json.dumps(own))


JOB = ["recipe=line", f"recipe._target_={__name__}.Cooled", "optimizer=sgd", "optimizer.lr=0.1"]
JOB += ["optimizer.momentum=0.9", "scheduler=constant", "scheduler.warmup_steps=0"]
JOB += ["train.batch_size=4", "train.shuffle=false", "train.clip_norm=null"]


def steps(run):
    return [int(name.removeprefix("step-")) for name in run.checkpoints]


def test_milestones_outlive_pruning_and_a_resume_with_other_settings(train):
    job = [*JOB, "checkpoint.every=1", "checkpoint.keep=1", "checkpoint.keep_best=false"]
    run = train(*job, "checkpoint.keep_every=4", "train.steps=10", ranks=2)
    assert steps(run) == [4, 8, 10]
    train(*job, "checkpoint.keep_every=epoch", "train.steps=17", resume=run)
    assert steps(run) == [4, 8, 12, 15, 17]
    assert steps(train(*job, "train.steps=20", resume=run)) == [4, 8, 12, 15, 20]


@pytest.mark.cpu_only
def test_several_best_checkpoints_are_kept(train):
    job = [*JOB, "optimizer.lr=0.5", "train.eval_every=1", "train.steps=12", "checkpoint.keep=1"]
    run = train(*job, "checkpoint.keep_best=3")
    best = torch.tensor(run.column("eval_loss")).argsort()[:3] + 1
    assert steps(run) == sorted({*best.tolist(), 12})


def test_export_writes_any_checkpoint_or_a_mean_through_the_recipe(cli):
    job = [*JOB, "strategy=fsdp", "hardware.devices=2", "train.ema=0.5"]
    run = cli.train("run", *job, "train.steps=6", "checkpoint.keep_every=2")
    opened = launcher.Run(run.path)
    states = [opened.model(checkpoint=step).state_dict() for step in (2, 4, "last")]
    assert_identical(states[2], run.weights)

    cli("export", "run", "--checkpoint", "4", "--to", "one").expect(0)
    assert_identical(cli.run("one").weights, states[1])
    own = json.loads((cli.folder / "one/own.json").read_text())
    assert own == {"updates": 4, "step": 4, "bias": states[1]["3.bias"].item()}

    cli("export", "run", "--checkpoint", "2,4,run/checkpoints/step-000006", "--to", "mean").expect(
        0
    )
    mean = cli.run("mean").weights
    torch.testing.assert_close(mean, {name: sum(s[name] for s in states) / 3 for name in mean})
    assert torch.equal(mean["2.weight"], states[0]["2.weight"])  # which is frozen
    assert_identical(opened.model(checkpoint=[2, 4, 6]).state_dict(), mean)
    averages = opened.model("ema", checkpoint=[2, 4, 6]).state_dict()
    assert_identical(load_file(cli.folder / "mean/ema.safetensors"), averages)
    assert json.loads((cli.folder / "run/own.json").read_text())["step"] == 6

    cli("export", "run", "--checkpoint", "3", "--to", "x").refused("step 3", "2, 4, 6")
    cli("export", "run", "--checkpoint", "6,last", "--to", "x").refused("named twice")
    cli("export", "run", "--to", "one").refused("not empty")
    (run.path / "checkpoints/step-000002/rank-00001.safetensors").write_bytes(b"")
    cli("export", "run", "--checkpoint", "2,4", "--to", "x").refused("step-000002", "0 bytes")
    assert not (cli.folder / "x").exists()


def cooled_by_hand():
    """Five steps on the first data, and four on the second from its start, with one optimizer."""
    model = Cooled().model()
    initial = {name: p.detach().clone() for name, p in model.named_parameters() if p.requires_grad}
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    for recipe, count in ((Cooled(), 5), (Cooled(first=100, size=8), 4)):
        for step in range(count):
            first = 4 * step % recipe.size
            optimizer.zero_grad()
            recipe.loss(model, recipe.train_data()[first : first + 4]).backward()
            optimizer.step()
    return initial, model.state_dict()


@pytest.mark.matrix(but=["colossalai2*cpu", "fsdp*cuda"])
@over(ranks=[2], keep=engines("32"))
def test_cool_down_keeps_the_optimizer_and_reads_other_data_from_its_start(train, cell, ranks):
    first = train(*JOB, "train.steps=5", "train.eval_every=1")
    job = [*JOB, f"checkpoint.load='{first.path}'", "recipe.first=100", "recipe.size=8", "seed=1"]
    job += ["train.epochs=2", "checkpoint.new_data=true", "checkpoint.export=best"]
    run = train(*job, *cell.overrides(), ranks=ranks, stop_after=1)
    train(*job, resume=run)  # which must not begin the data again
    initial, final = cooled_by_hand()
    assert update_error(run.weights, final, initial) < 1e-5
    assert run.column("items_seen") == [24, 28, 32, 36] and run.record["exported_step"] == 9


@pytest.mark.cpu_only
def test_other_data_is_refused_without_new_data_which_no_later_run_inherits(cli):
    cli.train("first", *JOB, "train.steps=2")
    other = ["checkpoint.load=first", "+recipe.size=8", "train.steps=3"]
    cli(*other).refused("checkpoint.new_data=true")
    cli("checkpoint.new_data=true").refused("checkpoint.load=DIR")
    cli.train("second", *other, "checkpoint.new_data=true")
    third = cli.train("third", "checkpoint.load=second", "train.steps=4")
    manifest = json.loads((third.path / "checkpoints/step-000004/manifest.json").read_text())
    assert manifest["position"] == {"epoch": 0, "offset": 8}


class Wrapped(Cooled):
    def model(self):
        return nn.ModuleDict({"encoder": super().model(), "head": nn.Linear(1, 1)})

    def loss(self, model, batch):
        return model["head"](model["encoder"](batch[0])).mean()

    export = Recipe.export


class Hostile:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_init_from_maps_a_prefix_of_a_torch_file_and_runs_none_of_its_code(train, tmp_path):
    weights = randomise(Cooled().model(), seed=5).state_dict()
    state = {f"net.{name}": tensor for name, tensor in weights.items()} | {"other": torch.ones(1)}
    extras = {"hyper_parameters": {"net": nn.Linear(1, 1), "x": Hostile(tmp_path / "ran")}}
    torch.save({"state_dict": state, **extras}, tmp_path / "a.ckpt")
    job = [*JOB, f"recipe._target_={__name__}.Wrapped", "optimizer.lr=0", "train.steps=1"]
    job += [f"checkpoint.init_from='{tmp_path}/a.ckpt'"]
    run = train(*job, "checkpoint.strip_prefix=net", "checkpoint.add_prefix=encoder.", ranks=2)
    assert_identical({name: run.weights[f"encoder.{name}"] for name in weights}, weights)
    assert not (tmp_path / "ran").exists()
    for more, phrase in (
        ([], "strip_prefix"),
        (["checkpoint.strip_prefix=nte"], "from: net, other"),
    ):
        with pytest.raises(Refusal, match=phrase):
            train(*job, *more)


def test_numpys_numbers_are_read_from_a_torch_file(tmp_path):
    numbers = [np.float64(0.1), np.float32(2.5), np.int64(-3), np.True_]
    torch.save({"numbers": numbers, "text": [np.str_("a")]}, tmp_path / "a.ckpt")
    read = load_torch_file(tmp_path / "a.ckpt")
    assert read["numbers"] == numbers and has_unread(read["text"])
