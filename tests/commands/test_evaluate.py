"""`evaluate`, `checkpoint.strict`, `debug=true`, and runs from Python."""

import json
import os
import subprocess
import sys

import pytest
import torch

from launcher import Refusal, Run
from tests.research import Research, Stack
from tests.training.evaluation.test_monitor import WATCHED

pytestmark = pytest.mark.slow


def metrics(cli, *arguments):
    return json.loads(cli("evaluate", "--json", *arguments).expect(0).out)


def test_evaluate_reproduces_logged_metrics_and_leaves_the_run_unchanged(cli):
    run = cli.train("outputs/run", *WATCHED, "train.ema=0.5")
    before = run.record, run.rows, run.checkpoints
    logged = {row.pop("step"): row for row in run.rows if "eval_loss" in row}
    assert metrics(cli) == logged[10]
    sharded = ["strategy=deepspeed", "strategy.stage=3", "hardware.devices=2"]
    best = metrics(cli, "outputs/run", "--checkpoint", "best", *sharded)
    assert best == pytest.approx(logged[9], rel=1e-5)
    average = metrics(cli, "--checkpoint", "outputs/run/ema.safetensors")
    assert average["eval_loss"] == logged[10]["eval_ema_loss"] and "eval_ema_loss" not in average
    assert metrics(cli, *WATCHED)["eval_loss"] > logged[1]["eval_loss"]  # as the recipe builds it
    assert (run.record, run.rows, run.checkpoints) == before
    cli("evaluate", "--checkpoint", "nowhere").refused("nowhere does not exist")


def test_evaluate_covers_each_job_of_a_sweep(cli):
    cli("-m", *WATCHED, "optimizer.lr=0.01,0.1", "hydra.sweep.dir=sweep").expect(0)
    losses = {job: found["eval_loss"] for job, found in metrics(cli, "sweep").items()}
    assert losses == {job: cli.run(f"sweep/{job}").rows[-1]["eval_loss"] for job in "01"}


class NewHead(Research):
    def model(self):
        return Stack(outputs=1)

    def loss(self, model, batch):
        return model(batch[0]).square().mean()


def test_non_strict_load_skips_and_lists_mismatched_tensors(train, cli):
    first = train(*WATCHED)
    second = [
        *WATCHED[:1],
        f"recipe._target_={__name__}.NewHead",
        "train.steps=1",
        "optimizer.lr=0",
    ]
    start = f"checkpoint.init_from='{first.path}'"
    cli(*second, start).refused("head.weight has shape", "checkpoint.strict=false")
    run = train(*second, start, "checkpoint.strict=false", "strategy=fsdp", ranks=2)
    assert "gives 4 of the model's 6 tensors: head.weight" in run.record["notices"][0]
    assert torch.equal(run.weights["layers.0.weight"], first.weights["layers.0.weight"])
    assert torch.equal(run.weights["head.weight"], train(*second).weights["head.weight"])


def test_loading_into_a_changed_model_is_refused(train, monkeypatch):
    run = Run(train(*WATCHED).path)
    assert torch.equal(run.model().head.weight, train.last.weights["head.weight"])
    with pytest.raises(Refusal, match="was given 'last'"):
        run.model("last")
    monkeypatch.setattr(Research, "model", lambda _: torch.nn.ModuleDict({"renamed": Stack()}))
    with pytest.raises(Refusal, match="does not fit the recipe's model"):
        run.model()


def test_loading_refuses_another_projects_module_of_the_same_name(train, monkeypatch, tmp_path):
    run = Run(train(*WATCHED).path)
    (other := tmp_path / "other.py").write_text("class Scripted: ...")
    monkeypatch.setattr("tests.training.evaluation.test_monitor.__file__", str(other))
    with pytest.raises(Refusal, match=r"this process has imported .*other\.py"):
        run.model()


class Pausing(Research):
    def loss(self, model, batch):
        if self.step == 2 and model.training:
            breakpoint()
        return super().loss(model, batch)


def test_debug_runs_in_the_commands_own_process_where_a_debugger_works(cli):
    job = ["recipe=line", f"recipe._target_={__name__}.Pausing", "train.steps=3", "debug=true"]
    job += ["hardware.devices=4", "cluster=slurm", "hydra.run.dir=run"]
    typed = "import os\np 'stopped at', self.step, os.getppid()\nc\n"
    options = {"cwd": cli.folder, "env": cli.variables(), "capture_output": True, "text": True}
    done = subprocess.run([sys.executable, "-m", "launcher", *job], input=typed, **options)
    assert f"('stopped at', 2, {os.getpid()})" in done.stdout, done.stdout + done.stderr
    assert (done.returncode, cli.run("run").record["state"]) == (0, "completed")


NOTEBOOK = """
import os, random, shutil, sys, torch
import launcher
from launcher import Recipe, context, phase

class Mine(Recipe):
    def __init__(self, width):
        self.width = width
    def model(self):
        return torch.nn.Sequential(torch.nn.Linear(2, self.width))
    def train_data(self):
        return torch.randn(8, 2)
    @phase("0")
    def fit(self, model, batch):
        return {"loss": model(batch).square().mean(), "at": context.step}

def process():
    generators = random.getstate(), torch.get_rng_state().tolist()
    return os.getcwd(), dict(os.environ), sys.path[:], generators

before = process()
run = launcher.run(Mine(width=3), "train.steps=4", "strategy=fsdp", "hardware.devices=2")
assert process() == before
assert (run.state, run.metrics["fit_at"]) == ("completed", 4)
assert [row["step"] for row in run.history()] == [1, 4]
try:
    launcher.run("train.stepz=4")
except launcher.Refusal as error:
    print("refused:", error)
moved, random_state = launcher.Run(shutil.move(run.folder, "moved")), process()[3:]
print("weights:", moved.model()[0].weight.tolist())
assert process()[3:] == random_state
"""


def test_recipe_that_exists_only_in_the_callers_process_runs_and_resumes(cli):
    shown = cli.shell(sys.executable, "-c", NOTEBOOK).expect(0).out
    assert "Did you mean train.steps?" in shown.partition("refused:")[2]
    assert f"weights: {cli.run('moved').weights['0.weight'].tolist()}" in shown
    cli("resume", "moved", "train.steps=6").expect(0)
