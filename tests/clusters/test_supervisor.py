"""A run whose rank is killed, hangs or fails restarts by itself, and ends with the same result."""

import json
import os
import random
import signal
import sys
import time

import psutil
import pytest

from launcher import context
from launcher.loggers import Logger
from tests import recipes
from tests.faults import Unlucky, UnluckyLine, UnluckyNormed, faults
from tests.hazards import using
from tests.support.cells import engines, over
from tests.support.command import wait_until
from tests.support.results import assert_identical

pytestmark = pytest.mark.slow

RUN = ["hardware.devices=2", "train.steps=12", "train.batch_size=8", "train.log_every=1"]
UNLUCKY = [*using(Unlucky), *RUN]


def assert_as_if_undisturbed(run, calm):
    assert (run.record["state"], run.record["error"]) == ("completed", None)
    assert_identical(run.weights, calm.weights)
    for name in ("step", "loss", "eval_loss"):
        assert run.column(name) == calm.column(name)
    assert not list(run.path.glob("checkpoints/.*")) + list(run.path.glob("checkpoints/*.damaged*"))


def assert_no_process_is_left(cli):
    def left():
        found = psutil.process_iter(["cwd", "status"])
        living = (p for p in found if p.info["status"] != psutil.STATUS_ZOMBIE)
        return [p for p in living if (p.info["cwd"] or "").startswith(str(cli.folder))]

    wait_until(lambda: not left(), "the run's processes to end")


def summary(run, *names):
    return [tuple(each[name] for name in names) for each in run.record["incidents"]]


@pytest.mark.gpu_too
def test_killed_rank_costs_no_step_under_ddp_and_is_reported_everywhere(cli):
    result = cli(*UNLUCKY, "hydra.run.dir=run", **faults("SIGKILL forward 6 1")).expect(0)
    run = cli.run("run")
    assert_as_if_undisturbed(run, cli.train("calm", *UNLUCKY))
    (incident,) = run.record["incidents"]
    assert incident.items() >= {"step": 6, "rank": 1, "saved_step": 5, "lost_steps": 0}.items()
    assert (incident["node"], run.record["restarts"]) == (os.uname().nodename, 1)
    assert 0 < incident["lost_seconds"] < run.record["allocated_seconds"]
    assert 0 < run.record["goodput"] < 1
    cli("report", "run").expect(0)
    status, page = cli("status", "run").out, (run.path / "report.html").read_text()
    for text in (result.out, status, page):
        assert "rank 1 was killed by SIGKILL" in text
    assert "went into steps that the run keeps" in status
    assert run.checkpoints == ["step-000012"]  # the survivor's was only an interim one


@pytest.mark.matrix(but=["Normed", "evaluation"])
@pytest.mark.parametrize(
    ("recipe", "fault", "more"),
    [
        (Unlucky, "SIGKILL backward 6 0", "train.ema=0.9 precision=16 train.micro_batch_size=2"),
        (UnluckyNormed, "SIGKILL optimizer 6 0", "optimizer=sgd"),
        (Unlucky, "SIGKILL evaluation 6 0", "train.eval_every=3 train.ema=0.9"),
        (Unlucky, "SIGKILL save 6 0", "checkpoint.every=6 checkpoint.background=false"),
        (Unlucky, "SIGKILL save 6 1", "checkpoint.every=6"),
        (Unlucky, "crash forward 6 2", "hardware.devices=3"),
        (Unlucky, "exit forward 6 0", "strategy=deepspeed strategy.stage=0"),
        (Unlucky, "SIGKILL hook 6 1", "+callbacks.a._target_=tests.faults.Hooks"),
        (Unlucky, "SIGKILL hook 6 1", "+callbacks.a._target_=tests.faults.CountingHooks"),
        (Unlucky, "device forward 6 0", ""),
        (Unlucky, "network backward 6 1", "strategy=fsdp"),
    ],
)
def test_survivors_save_every_finished_step_wherever_the_fault_strikes(cli, recipe, fault, more):
    arguments = [*using(recipe), *RUN, *more.split()]
    run = cli.train("run", *arguments, **faults(fault))
    assert_as_if_undisturbed(run, cli.train("calm", *arguments))
    ((saved, lost),) = summary(run, "saved_step", "lost_steps")
    assert saved >= 5 and lost == 0


class OwnTotals(Unlucky):
    """After a while, each rank adds up its own losses, which no other could save for it."""

    total = 0.0

    def loss(self, model, batch):
        means = super().loss(model, batch)
        if model.training and not context.is_filler and self.step > 5:
            self.total += means["loss"].item()
        return {**means, "total": self.total}


@pytest.mark.matrix(but=["OwnTotals"])
@pytest.mark.parametrize(
    ("recipe", "more", "fault"),
    [
        (OwnTotals, "seed=0", "forward 7"),
        (Unlucky, "+callbacks.a._target_=tests.faults.CountingHooks", "forward 7"),
        (Unlucky, "+callbacks.a._target_=tests.faults.Hooks", "hook 6"),
        (Unlucky, "strategy=fsdp", "forward 7"),
    ],
)
def test_survivor_that_lacks_part_of_the_state_saves_nothing(cli, recipe, more, fault):
    arguments = [*using(recipe), *RUN, more, "checkpoint.every=4", "checkpoint.background=false"]
    run = cli.train("run", *arguments, **faults(f"SIGKILL {fault} 0"))
    assert_as_if_undisturbed(run, calm := cli.train("calm", *arguments))
    assert run.column("total") == calm.column("total")
    assert summary(run, "saved_step", "lost_steps") == [(4, 2)]


def test_checkpoint_whose_background_save_is_lost_with_a_rank_is_made_again(cli):
    arguments = [*UNLUCKY, "checkpoint.every=4", "checkpoint.keep=9", "checkpoint.background=true"]
    run = cli.train("run", *arguments, **faults("hang save 4 1", "SIGKILL forward 7 1"))
    assert run.checkpoints == ["step-000004", "step-000008", "step-000012"]
    assert_as_if_undisturbed(run, cli.train("calm", *arguments))


def test_lost_checkpoint_is_made_again_if_the_next_save_was_waiting_for_it(cli):
    arguments = [*UNLUCKY, "train.steps=24", "checkpoint.every=6", "checkpoint.keep=9"]
    arguments.append("checkpoint.background=true")
    run = cli.train("run", *arguments, **faults("hang save 12 1", "SIGKILL optimizer 18 1"))
    assert run.checkpoints == [f"step-{step:06d}" for step in (6, 12, 18, 24)]


@pytest.mark.matrix(but=["SIGSTOP"])
@pytest.mark.parametrize(("kind", "strategy"), [("hang", "fsdp"), ("SIGSTOP", "ddp")])
def test_hang_is_found_long_before_the_timeout_and_costs_no_step(cli, kind, strategy):
    arguments = [*UNLUCKY, f"strategy={strategy}"]
    run = cli.train("run", *arguments, **faults(f"{kind} forward 8 1"), SHORTEST_TIMEOUT="4")
    assert_as_if_undisturbed(run, cli.train("calm", *arguments))
    assert summary(run, "kind", "step", "rank", "lost_steps") == [("hang", 8, 1, 0)]


class Dawdling(Unlucky):
    """The evaluation of step 8, or that step itself, takes six seconds."""

    def __init__(self, where):
        super().__init__()
        self.where = where

    def loss(self, model, batch):
        is_here = self.where == ("step" if model.training else "evaluation")
        if is_here and self.step == 8 and os.environ["RANK"] == "0" and not context.is_filler:
            time.sleep(6)
        return super().loss(model, batch)


class SlowLogger(Logger):
    def log(self, row):
        time.sleep(12 * (row["step"] == 8 and "loss" in row))


@pytest.mark.matrix
@pytest.mark.cpu_only
@pytest.mark.parametrize(("where", "incidents"), [("evaluation", 0), ("step", 1), ("logger", 1)])
def test_slow_evaluation_is_no_hang_and_a_slow_step_is_waited_for_the_second_time(
    cli, where, incidents
):
    arguments = [*using(Dawdling), *RUN, f"+recipe.where={where}", "train.eval_every=8"]
    if where == "logger":
        arguments += [f"logger._target_={__name__}.SlowLogger", "train.eval_every=null"]
    run = cli.train("run", *arguments, SHORTEST_TIMEOUT="3")
    assert (run.record["state"], len(run.record["incidents"])) == ("completed", incidents)


@pytest.mark.matrix(but=["crash", "assert"])
@pytest.mark.parametrize(
    ("fault", "more", "attempts", "phrase"),
    [
        ("crash forward 5 1 always", "seed=0", 2, "twice at step 5"),
        ("SIGKILL forward 5 1 always", "strategy=fsdp", 2, "twice at step 5"),
        ("device forward 5 0 always", "seed=0", 2, "uncorrectable ECC"),
        ("SIGKILL start 0 1 always", "seed=0", 2, "ran out of memory"),
        ("SIGKILL forward 5 1", "cluster.max_restarts=0", 1, "rank 1 was killed by SIGKILL"),
        ("assert forward 5 1", "seed=0", 1, "device-side assert"),
    ],
)
def test_fault_that_a_restart_cannot_cure_ends_the_run(cli, fault, more, attempts, phrase):
    result = cli(*UNLUCKY, more, "hydra.run.dir=run", **faults(fault)).expect(1)
    run = cli.run("run")
    assert phrase in result.err and run.record["state"] == "failed"
    assert run.log(0).count("the run starts again") == run.record["restarts"] == attempts - 1
    assert_no_process_is_left(cli)


@pytest.mark.matrix
def test_only_restarts_that_bring_no_new_step_count(cli):
    limit = [*UNLUCKY, "strategy=fsdp", "cluster.max_restarts=2"]
    ahead = cli.train("ahead", *limit, **faults(*(f"SIGKILL forward {n} 1" for n in (3, 5, 7, 9))))
    assert ahead.record["restarts"] == 4
    setbacks = [f"SIGKILL {place} {n} 1" for place, n in (("forward", 9), ("start", 1))]
    run = cli.train("run", *limit, **faults(*setbacks, "exit start 2 0"), status=1)
    assert "cluster.max_restarts=2 restarts brought no new step" in run.record["error"]
    cli("resume", "run", **faults("SIGKILL forward 1 1 always")).expect(1)
    assert [action for (action,) in summary(run, "action")[2:]] == ["end", "restart", "end"]


def test_rank_that_is_killed_as_the_run_stops_is_not_restarted(cli):
    both = faults("SIGTERM forward 5 0", "SIGKILL backward 5 1")
    run = cli.train("run", *UNLUCKY, **both, status=75)
    assert (run.record["state"], run.checkpoints) == ("stopped", ["step-000004"])
    assert "rank 1 was killed" in run.record["reason"]


@pytest.mark.matrix
def test_killed_loader_worker_restarts_the_run(cli):
    cli.write("hold", "")
    arguments = [*UNLUCKY, "train.steps=40", "train.workers=1", "+recipe.slow_from=3"]
    command, run = cli.start(*arguments, "hydra.run.dir=run"), cli.run("run")
    wait_until(lambda: run.step() >= 3)
    command.children()[-1].children()[0].kill()
    wait_until(lambda: run.record["incidents"])
    (cli.folder / "hold").unlink()
    command.wait().expect(0)
    assert "DataLoader worker" in run.record["incidents"][0]["cause"]
    assert_as_if_undisturbed(run, cli.train("calm", *arguments))


@pytest.mark.matrix
def test_restart_runs_the_code_that_was_started(cli):
    source = (
        "from tests.faults import Unlucky\n"
        "class Mine(Unlucky):\n"
        "    def loss(self, model, batch):\n"
        "        import late\n"
        "        return {**super().loss(model, batch), 'version': late.VERSION}\n"
    )
    cli.write("mine.py", source)
    cli.write("late.py", "VERSION = 1")
    cli.write("hold", "")
    arguments = [*UNLUCKY, "recipe._target_=mine.Mine", "train.steps=30", "+recipe.slow_from=3"]
    command, run = cli.start(*arguments, "hydra.run.dir=run"), cli.run("run")
    wait_until(lambda: run.step() >= 3)
    cli.write("late.py", "VERSION = 22")
    command.children()[-1].send_signal(signal.SIGKILL)
    (cli.folder / "hold").unlink()
    command.wait().expect(0)
    assert run.record["restarts"] == 1 and set(run.column("version")) == {1}


@pytest.mark.matrix
@pytest.mark.cpu_only
def test_ranks_under_torchrun_restart_in_their_tasks(cli):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = [*torchrun, "-m", "launcher", *UNLUCKY, "hydra.run.dir=run"]
    cli.shell(*command, **faults("SIGKILL forward 6 0")).expect(0)
    assert_as_if_undisturbed(cli.run("run"), cli.train("calm", *UNLUCKY))
    assert summary(cli.run("run"), "step", "rank", "lost_steps") == [(6, 0, 0)]


def drawn_faults(seed, steps):
    """Faults at different steps, since two at one would count as one that has returned."""
    draw = random.Random(seed)
    places = ["forward", "backward", "optimizer", "save", "evaluation"]
    kinds = ["SIGKILL", "SIGKILL", "SIGKILL", "crash", "device", "network", "hang", "SIGSTOP"]
    drawn = []
    for step in range(8, steps, 9):
        kind, place = draw.choice(kinds), draw.choice(places)
        if kind not in ("SIGKILL", "crash"):  # only in a step is a hang found early
            place = draw.choice(places[:2])
        drawn.append(f"{kind} {place} {step + draw.randrange(2)} {draw.randrange(2)}")
    return [*drawn, f"SIGKILL start {draw.randint(1, len(drawn))} {draw.randrange(2)}"]


CHAOS = ["train.steps=33", "train.batch_size=8", "train.eval_every=5", "checkpoint.every=3"]


@pytest.mark.draws(1)
@over(ranks=[2], keep=engines("16"))
@pytest.mark.matrix(but=["ddp*cpu"])
def test_run_completes_through_random_faults_with_the_undisturbed_result(cli, cell, ranks, seed):
    arguments = [*using(Unlucky), *RUN, *CHAOS, *cell.overrides()]
    print(drawn := drawn_faults(f"{seed} {cell}", 30))
    run = cli.train("run", *arguments, **faults(*drawn), SHORTEST_TIMEOUT="4")
    assert len(list(run.path.glob("fault-*"))) == len(drawn) <= len(run.record["incidents"])
    assert_as_if_undisturbed(run, cli.train("calm", *arguments))
    assert_no_process_is_left(cli)


class Straggling(recipes.Stack):
    def __init__(self, where):
        super().__init__()
        self.where = where

    def collate(self, samples):
        time.sleep(0.05 * (self.where == "data" and os.environ.get("RANK") == "1"))
        return super().collate(samples)

    def loss(self, model, batch):
        time.sleep(0.05 * (self.where == "forward" and os.environ["RANK"] == "1"))
        return super().loss(model, batch)


@pytest.mark.matrix(but=["forward-ddp"])
@pytest.mark.parametrize("strategy", ["ddp", "fsdp", "deepspeed strategy.stage=3", "colossalai"])
@pytest.mark.parametrize("where", ["data", "forward"])
@pytest.mark.cpu_only  # a simulated device has no clock
def test_steadily_slow_rank_is_named_with_its_node(cli, where, strategy):
    arguments = [*using(Straggling), *RUN, "train.steps=110", *f"strategy={strategy}".split()]
    cli.train("run", *arguments, f"+recipe.where={where}")
    (slow,) = json.loads(cli("status", "run", "--json").out)[0]["slow_ranks"]
    assert (slow["rank"], slow["node"]) == (1, os.uname().nodename)
    assert "rank 1 on" in cli("status", "run").out


def test_saves_come_more_often_after_a_fault_that_has_cost_steps(cli):
    cli.write("hold", "")
    arguments = [*using(UnluckyLine), *RUN, "strategy=fsdp", "train.steps=5000"]
    arguments += ["checkpoint.keep=9", "+recipe.slow_from=3"]
    command = cli.start(*arguments, "hydra.run.dir=run", **faults("SIGKILL forward 3 1"))
    run, seen = cli.run("run"), set()
    wait_until(lambda: seen.update(run.checkpoints) or len(seen) >= 3, "three interim saves")
    command.signal(signal.SIGTERM)
    command.wait().expect(75)
    assert len(run.checkpoints) == 1 and run.record["save_seconds"] > 0
