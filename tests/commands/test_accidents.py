"""Ordinary accidents: a closed terminal, lost files, a full disk, a copied project."""

import fcntl
import json
import os
import pty
import resource
import shutil
import signal
from functools import partial
from pathlib import Path

import pytest
import torch

from launcher import Refusal, context
from tests.faults import UnluckyLine, faults
from tests.support.command import wait_until

pytestmark = pytest.mark.slow

LINE = ["recipe=line", "train.steps=4"]
HELD = ["recipe=eventful", "train.steps=2000", "+recipe.hold=hold", "hydra.run.dir=run"]


def print_to(path):
    descriptor = os.open(path, os.O_WRONLY)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)


@pytest.mark.parametrize("accident", ["closed terminal", "broken pipe", "stuck pipe"])
def test_stop_saves_even_if_stdout_is_closed_or_blocked(cli, tmp_path, accident):
    if accident == "closed terminal":
        reader, other = pty.openpty()
        path = os.ttyname(other)
    else:
        os.mkfifo(path := tmp_path / "pipe")
        reader = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        other = os.open(path, os.O_WRONLY | os.O_NONBLOCK)
    cli.write("hold", "")
    command, run = cli.start(*HELD, prepare=partial(print_to, path), TERM="xterm"), cli.run("run")
    wait_until(lambda: run.step() >= 3)
    if accident == "stuck pipe":
        os.read(reader, 1 << 20)
        os.write(other, b"x" * fcntl.fcntl(other, fcntl.F_GETPIPE_SZ))
    else:
        os.close(reader)
    command.signal(signal.SIGHUP if accident == "closed terminal" else signal.SIGINT)
    wait_until(lambda: run.record["state"] != "running")
    assert run.checkpoints == [f"step-{run.record['step']:06d}"]
    os.close(other)
    if accident == "stuck pipe":
        os.close(reader)
    command.wait().expect(75)


def test_sweep_completes_when_stdout_cannot_be_written(cli):
    sweep = ["-m", *LINE, "seed=0,1", "hydra.sweep.dir=sweep"]
    cli(*sweep, prepare=partial(print_to, "/dev/full")).expect(0)
    assert cli.run("sweep/1").record["state"] == "completed"


def test_live_run_rewrites_its_deleted_record(cli):
    cli.write("hold", "")
    command, run = cli.start(*HELD, "train.steps=12"), cli.run("run")
    wait_until(lambda: run.step() >= 3)
    (run.path / "run.json").unlink()
    wait_until((run.path / "run.json").exists)
    (cli.folder / "hold").unlink()
    command.wait().expect(0)
    assert (run.record["state"], run.record["recipe"]) == ("completed", "eventful")


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("ending", [[], ["+recipe.event=SIGTERM"], ["+recipe.event=raise"]])
def test_resume_refuses_a_run_whose_checkpoints_were_deleted(cli, ending):
    cli("recipe=eventful", "train.steps=4", *ending, "hydra.run.dir=run")
    shutil.rmtree(cli.folder / "run" / "checkpoints")
    before = contents(cli.folder / "run")
    cli("resume", "run", "train.steps=8").refused("would start at step 0")
    assert contents(cli.folder / "run") == before


def test_resume_restarts_a_run_that_never_had_a_checkpoint(cli):
    run = cli.train("run", "recipe=eventful", "train.steps=4", "+recipe.event=SIGKILL", status=1)
    cli("resume", "run", "recipe.event=null").expect(0)
    assert run.record["first_step"] == 0


def test_lost_record_affects_only_its_row_and_resume_rewrites_it(cli):
    cli("-m", *LINE, "seed=0,1,2", "hydra.sweep.dir=sweep").expect(0)
    weights = cli.run("sweep/1").weights
    cli.write("sweep/1/run.json", "")
    (cli.folder / "sweep/2/run.json").unlink()
    shown = cli("status", "sweep").expect(0).out
    assert "1/run.json is empty" in shown and "2/run.json is missing" in shown
    cli("report", "sweep").expect(0)
    cli("status", "sweep/1").refused("is empty", "`resume` writes a new one")
    cli("resume", "sweep").expect(0)
    records = json.loads(cli("status", "sweep", "--json").out)
    assert [(r["state"], r["step"], r["first_step"]) for r in records[1:]] == [
        ("completed", 4, 4)
    ] * 2
    assert all(weights[name].equal(value) for name, value in cli.run("sweep/1").weights.items())


def test_no_lost_or_empty_file_gives_a_traceback(cli):
    cli("-m", *LINE, "seed=0", "hydra.sweep.dir=whole").expect(0)
    whole, sweep = cli.folder / "whole", cli.folder / "sweep"
    needed = ("sweep.json", "plan.json", "config.yaml", "choices.yaml", "overrides.yaml")
    names = [*needed, "format.yaml", "metrics.jsonl", "rank-0.log"]
    for number, name in enumerate(names):
        shutil.rmtree(sweep, ignore_errors=True)
        (path,) = shutil.copytree(whole, sweep).rglob(name)
        path.unlink() if number % 2 else path.write_text("")
        result = cli("resume", "sweep", "train.steps=5")
        result.refused(name, "Restore it") if name in needed else result.expect(0)
        assert "Traceback" not in cli(("status", "report", "logs")[number % 3], "sweep").text


def limit_files_to(size):
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


def test_full_disk_gives_a_clear_error_and_the_run_can_be_resumed(cli):
    arguments = ["recipe=line", "train.steps=150", "train.log_every=1", "checkpoint.every=20"]
    result = cli(*arguments, "hydra.run.dir=run", prepare=partial(limit_files_to, 20_000)).expect(1)
    assert "Traceback" not in result.text and "Make room" in result.err
    result = cli("resume", "run", prepare=partial(limit_files_to, 600))
    assert "Traceback" not in result.text and "plan.json: File too large" in result.err
    cli("resume", "run").expect(0)
    assert cli.run("run").column("step") == [*range(1, 151), 150]


MINE = "from tests.recipes import Line\nclass Mine(Line):\n    def prepare(self): print({!r})\n"


def test_copied_project_resumes_with_its_own_code(cli):
    cli.write("mine.py", MINE.format("the original"))
    cli.train("outputs/run", *LINE, "recipe._target_=mine.Mine")
    copy = shutil.copytree(cli.folder, cli.folder.with_name("copy"))
    backup = shutil.copytree(cli.folder / "outputs", cli.folder.with_name("backup") / "outputs")
    (copy / "mine.py").write_text(MINE.format("the copy"))

    assert (
        f"goes on in {copy}" in cli("resume", copy / "outputs/run", "train.steps=5").expect(0).out
    )
    assert "the copy" in cli.run(copy / "outputs/run").log()
    original, cli.folder = cli.folder, copy
    assert (
        f"are those of {original}" in cli("resume", backup / "run", "train.steps=5").expect(0).out
    )
    assert "the copy" not in cli.run(backup / "run").log()
    cli("resume", backup / "run", "train.steps=6", "--project", ".").expect(0)
    assert "the copy" in cli.run(backup / "run").log()


def bomb(first, level):
    lines = [f"v{n + 1}: {level.replace('V', f'${{v{n}}}')}" for n in range(25)]
    return "\n".join([f"v0: {first}", *lines, "recipe: {width: '${v25}'}"])


@pytest.mark.parametrize(
    ("text", "phrase"),
    [
        ("defaults: [bad]", "experiment/bad includes experiment/bad"),
        ("defaults: [other]", "experiment/bad includes experiment/other includes experiment/bad"),
        (bomb("x" * 1000, "VVV"), "limit of 1 MiB"),
        (bomb("''", "VVV"), "limit of 5,000 interpolations"),
        (bomb(list(range(1000)), "['V', 'V']"), "limit of 50,000 values"),
    ],
    ids=["itself", "through another", "long text", "empty text", "lists"],
)
@pytest.mark.cpu_only
def test_recursive_or_exploding_config_is_refused(cli, text, phrase):
    cli.write("conf/experiment/bad.yaml", text)
    cli.write("conf/experiment/other.yaml", "defaults: [bad]")
    cli(*LINE, "experiment=bad").refused(phrase)


def test_lost_checkpoints_are_refused_when_the_record_is_lost_too(cli):
    run = cli.train("run", *LINE)
    shutil.rmtree(run.path / "checkpoints")
    (run.path / "model.safetensors").unlink()
    cli.write("run/run.json", "")
    cli("resume", "run").refused("overwrite the results of 4 steps")
    assert run.rows[-1]["step"] == 4


def test_failure_to_write_metrics_saves_the_last_step(cli):
    limit = partial(resource.setrlimit, resource.RLIMIT_FSIZE, (30_000, 30_000))
    long = ["recipe=line", "train.steps=400", "train.log_every=1"]
    run = cli.train("run", *long, status=1, prepare=limit)
    assert run.record["step"] > 50 and run.checkpoints == [f"step-{run.record['step']:06d}"]


class Refusing(UnluckyLine):
    def __init__(self, at):
        super().__init__()
        self.at = at

    def loss(self, model, batch):
        means = super().loss(model, batch)
        if self.step == self.at:
            raise Refusal("this record is bad.")
        return means


@pytest.mark.cpu_only
@pytest.mark.parametrize(("step", "status"), [(1, 2), (2, 1)])
def test_bad_input_counts_as_refused_only_before_any_training(cli, step, status):
    recipe = [f"recipe._target_={__name__}.Refusing", f"+recipe.at={step}"]
    record = cli.train("run", *LINE, *recipe, status=status).record
    assert (record["error"], record["refused"]) == ("this record is bad.", status == 2)


@pytest.mark.cpu_only
@pytest.mark.parametrize(("step", "status"), [(1, 2), (3, 1)])
def test_steps_before_a_restart_count_as_training(cli, step, status):
    job = [f"recipe._target_={__name__}.Refusing", f"+recipe.at={step}", "checkpoint.every=1"]
    job += ["checkpoint.background=false"]
    run = cli.train("run", *LINE, *job, status=status, **faults(f"SIGKILL forward {step} 0"))
    assert (run.record["restarts"], run.record["refused"]) == (1, status == 2)
    cli("resume", "run").refused("this record is bad.")


@pytest.mark.cpu_only
def test_steps_of_an_earlier_command_do_not_count_as_training(cli):
    job = [f"recipe._target_={__name__}.Refusing", "+recipe.at=3", "train.steps=2"]
    run = cli.train("run", *LINE, *job)
    cli("resume", "run", "train.steps=4", **faults("SIGKILL forward 3 0")).refused("is bad.")
    assert (run.record["restarts"], run.record["refused"]) == (2, True)


class RefusingInSmallerParts(UnluckyLine):
    def loss(self, model, batch):
        if self.step == 3 and not (mark := Path(context.folder, "full")).exists():
            mark.touch()
            raise torch.OutOfMemoryError("CUDA out of memory.")
        if Path(context.folder, "full").exists():
            raise Refusal("this record is bad.")
        return super().loss(model, batch)


@pytest.mark.cpu_only
def test_unsaved_steps_before_a_smaller_micro_batch_count_as_training(cli):
    job = [f"recipe._target_={__name__}.RefusingInSmallerParts", "train.micro_batch_size=auto"]
    record = cli.train("run", *LINE, *job, "hardware.devices=2", status=1).record
    assert (record["error"], record["refused"]) == ("this record is bad.", False)
