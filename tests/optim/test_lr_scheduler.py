"""torch's schedulers, and the run's real length."""

import json

import pytest
import torch
from torch.optim import lr_scheduler

pytestmark = pytest.mark.slow

TORCH = "torch.optim.lr_scheduler"
LINE = ["recipe=line", "train.batch_size=7", "train.log_every=1", "optimizer=sgd"]


def rates(make, steps):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1e-3)
    scheduler, found = make(optimizer), []
    for _ in range(steps):
        found.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    return pytest.approx(found)


def one_cycle(steps):
    return rates(lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.1, steps), steps)


def custom(cli, scheduler, **top):
    config = {"defaults": [{"override /scheduler": "custom"}], "scheduler": scheduler, **top}
    cli.write("conf/experiment/mine.yaml", json.dumps(config))
    return [*LINE, "experiment=mine"]


@pytest.mark.matrix(but=["total_steps"])
@pytest.mark.parametrize("length", ["${total_steps:}", "${train.steps}", "${length}"])
def test_scheduler_length_follows_the_runs_length(cli, length):
    node = {"_target_": f"{TORCH}.OneCycleLR", "max_lr": 0.1, "total_steps": length}
    own = {"length": "${train.steps}"} if length == "${length}" else {}
    run = cli.train("run", *custom(cli, node, **own), "train.epochs=2")
    assert run.column("lr") == one_cycle(8)
    assert "now spans 12 steps" in cli("resume", "run", "train.steps=12").expect(0).out
    assert run.column("lr")[8:] == pytest.approx(one_cycle(12).expected[8:])


def test_resume_beyond_a_schedulers_fixed_length_is_refused(cli):
    node = {"_target_": f"{TORCH}.OneCycleLR", "max_lr": 0.1, "total_steps": 4}
    run = cli.train("run", *custom(cli, node), "train.steps=4")
    cli("resume", "run", "train.steps=8").refused("ends after 4 steps", "${total_steps:}")
    assert run.record["state"] == "completed"
    cli("resume", "run", "train.steps=8", "scheduler.total_steps=${total_steps:}").expect(0)


def test_total_steps_resolver_is_refused_outside_a_scheduler(cli):
    cli(*LINE, "train.eval_every=${total_steps:}").refused("only a scheduler's arguments")


@pytest.mark.parametrize("flag", [{"_partial_": True}, {}], ids=["partial", "bare"])
def test_inner_schedulers_get_the_optimizer(cli, flag):
    inner = [
        {"_target_": f"{TORCH}.LinearLR", "total_iters": 3, **flag},
        {"_target_": f"{TORCH}.CosineAnnealingLR", "T_max": "${total_steps:}", **flag},
    ]
    node = {"_target_": f"{TORCH}.SequentialLR", "schedulers": inner, "milestones": [3]}

    def by_hand(optimizer):
        warm_up = lr_scheduler.LinearLR(optimizer, total_iters=3)
        decay = lr_scheduler.CosineAnnealingLR(optimizer, 8)
        return lr_scheduler.SequentialLR(optimizer, [warm_up, decay], [3])

    assert cli.train("run", *custom(cli, node), "train.epochs=2").column("lr") == rates(by_hand, 8)
