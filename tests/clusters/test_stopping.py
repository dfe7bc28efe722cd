"""Failures, signals and crashes, with the command's real processes."""

import ctypes
import json
import os
import random
import re
import signal
import time

import pytest
import torch

from tests.recipes import Line
from tests.support.command import all_gone, wait_until
from tests.support.results import assert_identical

pytestmark = pytest.mark.slow

EVENTFUL = ["recipe=eventful", "train.steps=12", "train.batch_size=6", "train.log_every=1"]
TWO = [*EVENTFUL, "hardware.devices=2"]


def start_held(cli, *overrides):
    """A run that has reached step 3, and is slow from there until the file `hold` is gone."""
    cli.write("hold", "")
    arguments = [*TWO, "train.steps=2000", "+recipe.hold=hold", *overrides, "hydra.run.dir=run"]
    command = cli.start(*arguments)
    wait_until(lambda: cli.run("run").step() >= 3)
    return command


@pytest.mark.matrix(but=["fsdp", "deepspeed"])
@pytest.mark.parametrize("strategy", ["ddp", "fsdp", "deepspeed", "colossalai"])
def test_error_shown_is_that_of_the_rank_that_raised(cli, strategy):
    event = ["+recipe.event=raise", "+recipe.rank=1", f"strategy={strategy}"]
    result = cli(*TWO, *event, "hydra.run.dir=run").expect(1)
    assert "Traceback" in result.err and "the recipe's own mistake" in result.err
    record = cli.run("run").record
    assert (record["state"], record["failed_rank"]) == ("failed", 1)
    assert "the recipe's own mistake" in cli("status", "run").out


def test_killed_rank_ends_the_others_and_their_workers(cli):
    command = start_held(cli, "train.workers=1", "cluster.max_restarts=0")
    processes = command.descendants()
    assert len(processes) == 4
    max(command.children(), key=lambda child: child.pid).kill()
    assert "rank 1 was killed by SIGKILL" in command.wait().expect(1).err
    assert cli.run("run").record["state"] == "failed"
    wait_until(lambda: all_gone(processes))


def test_killed_launcher_ends_its_ranks_and_is_shown_as_failed(cli):
    command = start_held(cli, "train.workers=1")
    processes = command.descendants()
    assert json.loads(cli("status", "run", "--json").out)[0]["state"] == "running"
    command.signal(signal.SIGKILL)
    wait_until(lambda: all_gone(processes))
    assert json.loads(cli("status", "run", "--json").out)[0]["state"] == "failed"


@pytest.mark.matrix(but=["SIGTERM"])
@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGUSR2"])
def test_signal_to_one_rank_stops_all_at_one_step(cli, name):
    event = [f"+recipe.event={name}", "+recipe.rank=1", "train.workers=2"]
    run = cli.train("run", *TWO, *event, status=75)
    assert (run.record["state"], run.checkpoints) == ("stopped", ["step-000003"])
    cli("resume", "run").expect(0)
    assert_identical(run.weights, cli.train("whole", *TWO).weights)
    assert run.record["restarts"] == 1


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_signal_to_every_process_saves_and_stops(cli, number):
    command = start_held(cli, "train.workers=2")
    for process in command.descendants():
        process.send_signal(number)
    command.signal(number)
    assert "continue: python -m launcher resume run" in command.wait().expect(75).out
    run = cli.run("run")
    assert run.checkpoints == [f"step-{run.record['step']:06d}"]


def test_second_ctrl_c_ends_at_once(cli):
    command = cli.start(*TWO, "+recipe.event=freeze", "hydra.run.dir=run")
    wait_until(lambda: cli.run("run").step() == 2)
    processes = command.descendants()
    command.signal(signal.SIGINT)
    wait_until(lambda: "second Ctrl-C" in command.printed())
    command.signal(signal.SIGINT)
    assert "without a last checkpoint" in command.wait().expect(75).out
    assert all_gone(processes)


@pytest.mark.matrix(but=["spin"])
@pytest.mark.parametrize("event", ["freeze", "spin"])
def test_hung_rank_times_out_and_every_stack_is_logged(cli, event):
    arguments = [f"+recipe.event={event}", "+recipe.rank=1", "train.timeout=4"]
    arguments.append("cluster.max_restarts=0")
    run = cli.train("run", *TWO, *arguments, status=1)
    assert "train.timeout=4" in run.record["error"]
    assert "in backward" in run.log(0) and "in loss" in run.log(1)


def test_prepare_does_not_count_towards_the_timeout(cli):
    run = cli.train("run", *TWO, "+recipe.event=slow_prepare", "+recipe.at=6", "train.timeout=4")
    assert run.record["state"] == "completed"


def test_live_run_locks_its_folder_and_can_be_followed_and_cancelled(cli):
    command = start_held(cli)
    cli("resume", "run").refused("still running")
    cli(*TWO, "hydra.run.dir=run").refused("already holds a run")
    follower = cli.start("logs", "-f", "run")
    assert "cancelled 1 run" in cli("cancel", "run").expect(0).out
    command.wait().expect(75)
    run = cli.run("run")
    assert (run.record["state"], len(run.checkpoints)) == ("cancelled", 1)
    assert follower.wait().expect(0).out == run.log()
    cli("logs", "run", "--rank", "2").refused("no rank 2")


def test_runs_that_start_together_get_their_own_folders_and_ports(cli):
    commands = [cli.start(*TWO, "hydra.run.dir=outputs/${now:%Y}") for _ in range(3)]
    assert [command.wait().status for command in commands] == [0, 0, 0]
    assert len(list(cli.folder.glob("outputs/*/model.safetensors"))) == 3


@pytest.mark.matrix(but=["3-60"])
@pytest.mark.parametrize(("kills", "steps"), [(3, 60), (8, 150)])
def test_sigkill_at_random_moments_loses_no_checkpoint(cli, kills, steps):
    arguments = [*TWO, f"train.steps={steps}", "checkpoint.every=1", "train.eval_every=7"]
    run, moments, seen = cli.run("run"), random.Random(0), ""
    command = cli.start(*arguments, "hydra.run.dir=run")
    for _ in range(kills):
        wait_until(lambda seen=seen: max(run.checkpoints, default="") > seen)
        processes = command.descendants()
        time.sleep(moments.uniform(0, 0.05))
        seen = max(run.checkpoints)
        for process in moments.sample(processes, moments.randrange(3)):
            process.kill()
        command.signal(signal.SIGKILL)
        command.wait()
        wait_until(lambda processes=processes: all_gone(processes))
        assert max(run.checkpoints) >= seen
        seen = max(run.checkpoints)
        command = cli.start("resume", "run")
    assert "warning" not in command.wait().expect(0).out
    whole = cli.train("whole", *arguments)
    assert_identical(run.weights, whole.weights)
    for name in ("step", "loss", "eval_loss"):
        assert run.column(name) == whole.column(name)
    assert sorted(path.name for path in (run.path / "checkpoints").iterdir()) == whole.checkpoints


class Misbehaving(Line):
    """At step 3, rank 1 crashes in native code, or runs a collective of its own."""

    def __init__(self, how):
        super().__init__()
        self.how = how

    def loss(self, model, batch):
        if self.step == 3 and torch.distributed.get_rank() == 1:
            one = torch.ones(1, device=batch[0].device)
            if self.how == "crash":
                ctypes.string_at(0)
            elif self.how == "extra":
                torch.distributed.all_gather([one.clone(), one.clone()], one)
            else:
                torch.distributed.all_reduce(one.repeat(2))
        return super().loss(model, batch)


@pytest.mark.parametrize(
    ("how", "cause"),
    [
        ("crash", "rank 1 was killed by SIGSEGV: native code has crashed"),
        ("extra", "collectives do not match"),
        ("smaller", "collectives do not match"),
    ],
)
def test_segfault_or_collective_mismatch_shows_its_cause_and_every_stack(cli, how, cause):
    recipe = [f"recipe._target_={__name__}.Misbehaving", f"+recipe.how={how}"]
    recipe.append("cluster.max_restarts=0")
    result = cli("recipe=line", *recipe, "hardware.devices=2", "hydra.run.dir=run").expect(1)
    assert cause in result.err and cause in cli("status", "run").out
    stacks = dict(re.findall(r"rank (\d), innermost call first:\n((?:  .*\n)+)", result.err))
    assert "in backward" in stacks["0"] and "in loss" in stacks["1"]


class WithHelper(Line):
    """At step 3 it sends SIGTERM to a forked helper, as a pool of processes does when it closes."""

    def loss(self, model, batch):
        if self.step == 3 and not (pid := os.fork()):
            signal.raise_signal(signal.SIGTERM)
            os._exit(0)
        elif self.step == 3:
            os.waitpid(pid, 0)
        return super().loss(model, batch)


@pytest.mark.cpu_only
def test_signal_to_a_ranks_own_child_does_not_stop_the_run(cli):
    run = cli.train("run", "recipe=line", f"recipe._target_={__name__}.WithHelper", "train.steps=6")
    assert run.record["step"] == 6
