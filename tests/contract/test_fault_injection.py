"""Whatever the timing, a fault leaves a valid checkpoint, from which a resume is exact."""

import os
import random
import signal
import time
from functools import wraps

import pytest
import torch.distributed as dist

from launcher import context
from launcher.checkpoints import store
from launcher.checkpoints.staging import Staging
from launcher.distributed.store_world import StoreWorld
from tests import recipes
from tests.hazards import using
from tests.support.results import assert_identical

DELAYED = {
    dist: (
        "all_reduce",
        "broadcast",
        "all_gather_object",
        "gather_object",
        "broadcast_object_list",
    ),
    StoreWorld: ("gather", "collect", "broadcast"),
    store: ("write_tensors", "_commit", "_remove", "sync_folder"),
    Staging: ("copy",),
}
ENGINES = ("ddp", "fsdp", "deepspeed strategy.stage=2", "deepspeed strategy.stage=3", "colossalai")
STEPS = 10


def delayed(function, draw):
    def pause():  # now and then for longer than the ranks take to notice a failure
        time.sleep(draw.choices([0, 0.01, 0.7], [75, 24, 1])[0])

    @wraps(function)
    def call(*args, **kwargs):
        pause()
        result = function(*args, **kwargs)
        pause()
        return result

    return call


class Jittery(recipes.Stochastic):
    """`FAULT` in the environment has a seed, a kind, a place, a step and a rank."""

    def model(self):
        if fault := os.environ.get("FAULT"):
            draw = random.Random(f"{fault} {os.environ['RANK']}")
            for owner, names in DELAYED.items():
                for name in names:
                    setattr(owner, name, delayed(getattr(owner, name), draw))
        return super().model()

    def fail(self, place):
        _, kind, *when = os.environ.get("FAULT", "- -").split()
        if when == [place, str(self.step), os.environ["RANK"]]:
            if kind == "raise":
                raise ZeroDivisionError("on purpose")
            if kind == "hang":
                time.sleep(1000)
            os.kill(os.getpid(), getattr(signal, kind))

    def weight(self, batch):
        if not context.is_filler:
            self.fail("data")
        return super().weight(batch)

    def loss(self, model, batch):
        means = super().loss(model, batch)
        if means["loss"].requires_grad:
            self.fail("forward")
            means["loss"].register_hook(lambda _: self.fail("backward"))
        return means


def run_with_fault(cli, engine, fault, every, background):
    arguments = [*using(Jittery), *f"strategy={engine}".split(), "hardware.devices=2"]
    arguments += [f"train.steps={STEPS}", "train.batch_size=8", "train.log_every=1"]
    expected = cli.train("calm", *arguments)
    arguments += [f"checkpoint.every={every}", f"checkpoint.background={background}"]
    arguments += ["train.timeout=8"] * ("hang" in fault)
    arguments += ["cluster.max_restarts=0"]
    status = 75 if "SIGTERM" in fault else 1
    run = cli.train("run", *arguments, status=status, FAULT=fault)
    saved = run.checkpoints
    cli("resume", "run", "train.timeout=null").expect(0)
    assert_identical(run.weights, expected.weights)
    assert run.column("loss") == expected.column("loss")
    assert not list(run.path.glob("checkpoints/*.damaged*"))
    return int(saved[-1].removeprefix("step-")) if saved else 0


@pytest.mark.matrix
@pytest.mark.cpu_only  # where a resume gives the same bits
@pytest.mark.draws(1)
def test_random_fault_under_random_delays_loses_no_finished_step(cli, seed):
    draw = random.Random(seed)
    kind = draw.choice(["raise", "raise", "raise", "SIGTERM", "SIGTERM", "SIGKILL", "hang"])
    place, step = draw.choice(["data", "forward", "backward"]), draw.randint(3, STEPS - 3)
    fault, engine = f"{seed} {kind} {place} {step} {draw.randrange(2)}", draw.choice(ENGINES)
    print(fault, engine)
    saved = run_with_fault(cli, engine, fault, draw.choice([1, 3, "null"]), draw.random() < 0.6)
    assert kind == "SIGKILL" or saved >= step - 1


@pytest.mark.matrix(but=["forward"])
@pytest.mark.cpu_only
@pytest.mark.parametrize("place", ["forward", "data"])
def test_hung_rank_loses_no_finished_step(cli, place):
    assert run_with_fault(cli, "fsdp", f"0 hang {place} 5 1", "null", False) == 4
