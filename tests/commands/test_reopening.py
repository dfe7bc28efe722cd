"""Reopening a run uses its own config, code and data, and never exposes its secrets."""

import json
import signal
import stat
import sys

import pytest

from launcher.loggers import Logger
from tests.support.command import wait_until
from tests.support.results import assert_identical

pytestmark = pytest.mark.cpu_only

RECIPE = """
import json, os, time
import torch
from torch import nn
from launcher import Recipe
import parts

class Mine(Recipe):
    def __init__(self, file="", token="", size=600, edited=(), shift=0.0, frozen=False):
        vars(self).update({name: value for name, value in locals().items() if name != "self"})

    def model(self):
        from parts.layers import Activation
        model = nn.Sequential(nn.Linear(2, 8), Activation(), nn.Linear(8, 1))
        model[0].requires_grad_(not self.frozen)
        return model

    def points(self, count, seed):
        x = torch.randn(count, 2, generator=torch.Generator().manual_seed(seed))
        return x, x.sum(1, keepdim=True).sin()

    def train_data(self):
        x, y = self.points(self.size, 0)
        y[slice(*self.edited or [0])] = 9
        if os.path.exists("labels.txt"):
            y[1] = float(open("labels.txt").read())
        return list(zip(x, y))

    def eval_data(self):
        x, y = self.points(16, 1)
        return list(zip(x, y + self.shift))

    def loss(self, model, batch):
        if os.environ.get("FAIL") and self.step == 3:
            raise ValueError(f"cannot reach {self.token}")
        return nn.functional.mse_loss(model(batch[0]), batch[1])

    def export(self, model, folder):
        (folder / "token").write_text(self.token[::-1])
        if os.environ.get("EDIT"):
            open("parts/layers.py", "w").write("from torch.nn import Tanh as Activation")
        time.sleep(float(os.environ.get("EXPORT_SECONDS", 0)))
"""
MINE = ["recipe=mine", "train.steps=4", "train.log_every=1"]


@pytest.fixture
def cli(cli):
    cli.write("mine.py", RECIPE)
    cli.write("parts/__init__.py", "")
    cli.write("parts/layers.py", "from torch.nn import GELU as Activation\n")
    cli.write(
        "conf/recipe/mine.yaml", "_target_: mine.Mine\nfile: ''\ntoken: ''\nedited: []\nshift: 0"
    )
    return cli


def evaluated(cli, *more):
    return json.loads(cli("evaluate", "run", "--json", *more).expect(0).out)["eval_loss"]


def test_run_is_opened_with_its_code_snapshot_and_resumed_with_current_code(cli):
    run = cli.train("run", *MINE)
    own = run.record["metrics"]["eval_loss"]
    cli.write("parts/layers.py", "from torch.nn import Tanh as Activation\n")
    assert evaluated(cli) == pytest.approx(own)
    assert evaluated(cli, "--project", ".") != pytest.approx(own)
    script = (
        "import launcher, parts.layers as p; print(launcher.Run('run').model()[1], p.Activation)"
    )
    opened = cli.shell(sys.executable, "-c", script).expect(0).out
    assert "GELU(" in opened and "Tanh" in opened

    resumed = cli("resume", "run", "train.steps=6").expect(0)
    assert "the code has changed since this run last trained, in parts/layers.py" in resumed.out
    assert "code has changed" not in cli("resume", "run", "train.steps=8").expect(0).out
    assert [(each["step"], each["snapshot"]) for each in run.record["code"]] == [
        (0, ".launcher/code-1"),
        (4, ".launcher/code-2"),
    ]


def test_edit_during_a_local_sweep_reaches_none_of_its_jobs(cli):
    cli("-m", *MINE, "seed=0,0", "hydra.sweep.dir=sweep", EDIT="1").expect(0)
    assert_identical(cli.run("sweep/1").weights, cli.run("sweep/0").weights)
    cli("resume", "sweep", "optimizer.lr=0.5").refused("has completed", "optimizer.lr=0.5")
    cli("resume", "sweep", "recipe=mine").expect(0)


def test_snapshot_of_a_large_project_copies_only_imported_code(cli):
    cli.write("vendor/big.py", "#" * (17 << 20))
    code = cli.train("run", *MINE).path / ".launcher/code-1/project"
    assert (code / "vendor").is_symlink() and not (code / "parts/layers.py").is_symlink()


def test_checkpoint_load_inherits_the_runs_settings_and_best_weights(cli):
    settings = [
        *MINE,
        "optimizer.lr=2",
        "train.batch_size=16",
        "scheduler=constant",
        "train.steps=8",
    ]
    settings += [
        "train.eval_every=1",
        "checkpoint.export=best",
        "checkpoint.every=1",
        "checkpoint.keep=9",
    ]
    first = cli.train("first", *settings)
    best = first.record["exported_step"]
    assert best < 7
    load = "checkpoint.load=first/checkpoints/step-000007"
    out = cli(load, "strategy=single", "hydra.run.dir=second").expect(0).out
    assert "apart from strategy._target_=launcher.strategies.Single" in out
    second = cli.run("second")
    assert second.column("loss") == first.column("loss")[-1:]
    assert_identical(second.weights, first.weights)

    cli.write("conf/experiment/on.yaml", "checkpoint: {load: first}\ntrain: {steps: 9}")
    cli("-m", "experiment=on", "optimizer.lr=2,3", "hydra.sweep.dir=sweep").expect(0)
    assert [cli.run(f"sweep/{job}").column("lr") for job in range(2)] == [[2], [3]]
    header, row, _ = (cli.folder / "sweep/summary.csv").read_text().splitlines()
    shown = dict(zip(header.split(","), row.split(","), strict=True))
    assert float(shown["eval_loss"]) == cli.run("sweep/0").record["exported_metrics"]["eval_loss"]
    assert int(shown["exported_step"]) == best


def test_changed_data_is_refused_wherever_the_change_is(cli):
    labels, named = cli.write("labels.txt", "1.0"), cli.write("named.bin", "a")
    cli.train("run", *MINE, "recipe.file=named.bin")
    more = ["resume", "run", "train.steps=6"]
    cli(*more, "recipe.edited=[400,405]").refused("the training data has changed")
    cli(*more, "recipe.shift=1").refused("the held-out data has changed")
    labels.write_text("2.0")
    named.write_text("b")
    cli(*more).refused("labels.txt, recipe.file has other contents")
    labels.write_text("1.0")
    named.write_text("a")
    cli(*more).expect(0)


def test_secrets_are_redacted_from_output_and_readable_only_by_the_owner(cli):
    secret = "s3cr3t-value"
    arguments = [
        *MINE,
        "+key=${oc.env:MY_TOKEN}",
        "recipe.token='Bearer ${key}'",
        "hydra.run.dir=run",
    ]
    arguments += [
        "+hydra.job.env_set.AUTH=${oc.env:MY_TOKEN}",
        f"logger._target_={__name__}.Keeping",
    ]
    failed = cli(*arguments, MY_TOKEN=secret, FAIL="1").expect(1)
    assert "cannot reach Bearer ${key}" in failed.text
    resumed = cli("resume", "run").expect(0)
    run = cli.run("run")
    assert (run.path / "token").read_text()[::-1] == f"Bearer {secret}"
    setup = "cluster.setup='export T=${oc.env:MY_TOKEN}'"
    shown = cli(*MINE, "cluster=slurm", "hardware=cpu", "dry_run=true", setup, MY_TOKEN=secret)
    assert "export T=${oc.env:MY_TOKEN}" in shown.expect(0).out
    assert secret not in failed.text + resumed.text + shown.text
    assert "Bearer ${key}" in (run.path / "logged.json").read_text()
    holders = [p for p in run.path.rglob("*") if p.is_file() and secret.encode() in p.read_bytes()]
    assert {stat.S_IMODE(path.stat().st_mode) for path in holders} == {0o600}


class Keeping(Logger):
    def open(self, folder, config, step):
        (folder / "logged.json").write_text(json.dumps(config))


def test_damaged_frozen_weights_are_rebuilt_from_the_recipe(cli):
    sharded = ["strategy=fsdp", "hardware.devices=2"]
    run = cli.train("run", *MINE, "+recipe.frozen=true", "checkpoint.every=2", *sharded)
    file = run.path / "checkpoints/step-000004/frozen-00001.safetensors"
    whole = file.read_bytes()
    with file.open("r+b") as opened:
        opened.write(whole[:-1] + bytes([whole[-1] ^ 1]))
    cli("resume", "run", "train.steps=5", "strategy=ddp", "hardware.devices=1", "checkpoint.keep=9")
    assert run.record["first_step"] == 4 and "has been rebuilt" in str(run.record["notices"])
    assert (run.path / "checkpoints/step-000002" / file.name).read_bytes() == whole


def test_hung_export_ends_at_the_timeout_or_when_it_is_stopped(cli):
    running = cli.start(*MINE, "hydra.run.dir=stopped", EXPORT_SECONDS="999")
    wait_until((cli.folder / "stopped/token").exists)
    running.signal(signal.SIGTERM)
    run = cli.train("run", *MINE, "train.timeout=5", status=1, EXPORT_SECONDS="999")
    assert "no progress" in run.record["error"] and run.checkpoints == ["step-000004"]
    running.wait().expect(75)
    cli("resume", "stopped").expect(0)


def test_live_run_cannot_prune_the_checkpoint_that_is_being_evaluated(cli):
    running = cli.start(
        *MINE, "train.steps=99999", "checkpoint.every=5", "checkpoint.keep=1", "hydra.run.dir=run"
    )
    wait_until(lambda: cli.run("run").step() > 5)
    assert evaluated(cli) > 0
    running.signal(signal.SIGTERM)
    running.wait().expect(75)
    assert not list((cli.folder / "run/evaluations").rglob("*.safetensors"))


def test_torch_save_checkpoint_is_refused_with_an_explanation(cli):
    cli.write("last.ckpt", b"PK")
    cli(*MINE, "checkpoint.init_from=last.ckpt").refused("file of torch.save")
