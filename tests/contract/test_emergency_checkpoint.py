"""When a rank fails in the middle of a step, the last completed step is saved."""

import os
import time
from functools import partialmethod

import pytest

from launcher.base.errors import Failure
from launcher.training.recovery import Recovery
from tests import recipes
from tests.hazards import using
from tests.support.cells import engines, over
from tests.support.plain import Setting
from tests.support.results import assert_identical

pytestmark = pytest.mark.slow

ARGUMENTS = Setting("adamw", batch_size=8, micro_batch_size=2).overrides()


class FailingMidStep(recipes.Normed):
    """On step 5, the ranks in `ranks` raise: in their second forward pass, or in its backward."""

    def __init__(self, ranks=(), where="forward", writes=False):
        super().__init__(size=32)
        self.ranks, self.where, self.writes, self.calls = ranks, where, writes, 0

    def loss(self, model, batch):
        def fail(*_):
            raise ZeroDivisionError("in mid-step")

        if self.writes:
            next(model.parameters()).data.clamp_(-5, 5)
        means = super().loss(model, batch)
        self.calls += self.step == 5
        if self.calls == 2 and int(os.environ["RANK"]) in self.ranks:
            fail() if self.where == "forward" else means["loss"].register_hook(fail)
        return means


def assert_saves_last_step(train, arguments, ranks, *how):
    with pytest.raises(RuntimeError, match="ZeroDivisionError: in mid-step"):
        train(*arguments, *how, ranks=ranks)
    failed = train.last
    assert (failed.checkpoints, failed.record["saved_step"]) == (["step-000004"], 4)
    resumed = train(*arguments, ranks=ranks, resume=failed)
    assert_identical(resumed.weights, train(*arguments, ranks=ranks).weights)  # BatchNorm's too
    assert resumed.column("step") == [*range(1, 10), 9]


@pytest.mark.matrix(but=["fsdp*cpu", "colossalai2*cpu"])
@over(ranks=[2], keep=engines("32", "16"))
def test_error_on_one_rank_saves_the_last_completed_step(train, cell, ranks):
    arguments = [*using(FailingMidStep), *ARGUMENTS, *cell.overrides()]
    assert_saves_last_step(train, arguments, ranks, "+recipe.ranks=[1]")


@pytest.mark.matrix(but=["3-"])
@pytest.mark.parametrize(("ranks", "failing"), [(1, "[0]"), (3, "[0]"), (2, "[0,1]")])
def test_error_in_backward_saves_the_last_completed_step(train, ranks, failing):
    how = [f"+recipe.ranks={failing}", "+recipe.where=backward"]
    assert_saves_last_step(train, [*using(FailingMidStep), *ARGUMENTS], ranks, *how)


class SlowToLoad(FailingMidStep):
    """Rank 0 is still loading its batch for step 5 while rank 1 raises in that step."""

    def collate(self, samples):
        if self.step == 5 and self.ranks and os.environ["RANK"] == "0":
            time.sleep(1)
        return super().collate(samples)


def test_emergency_save_waits_for_a_rank_that_is_still_loading_data(train):
    whole_epoch = ["train.batch_size=6", "train.micro_batch_size=2"]  # no collective before step 5
    assert_saves_last_step(
        train, [*using(SlowToLoad), *ARGUMENTS, *whole_epoch], 2, "+recipe.ranks=[1]"
    )


class SlowToStep(FailingMidStep):
    """Rank 0 is held up between step 4's last collective and its update, while rank 1 goes on."""

    def loss(self, model, batch):
        if self.step == 4 and self.ranks and os.environ["RANK"] == "0" and model.training:
            Recovery.disarm = partialmethod(disarm_late, Recovery.disarm)
        return super().loss(model, batch)


def disarm_late(recovery, disarm):
    Recovery.disarm = disarm
    time.sleep(1)
    disarm(recovery)


def test_lagging_rank_finishes_its_update_before_the_emergency_save(train):
    unlogged = ["train.log_every=100", "train.batch_size=6", "train.micro_batch_size=2"]
    arguments = [*using(SlowToStep), *ARGUMENTS, *unlogged]
    with pytest.raises(RuntimeError, match="in mid-step"):
        train(*arguments, "+recipe.ranks=[1]", ranks=2)
    assert train.last.checkpoints == ["step-000004"]
    resumed = train(*arguments, ranks=2, resume=train.last)
    assert_identical(resumed.weights, train(*arguments, ranks=2).weights)


def test_nothing_is_saved_if_the_failed_step_may_have_written_to_weights(train):
    with pytest.raises(RuntimeError, match="in mid-step"):
        train(*using(FailingMidStep), *ARGUMENTS, "+recipe.ranks=[0]", "+recipe.writes=true")
    assert train.last.checkpoints == []


class Diverging(recipes.Line):
    def loss(self, model, batch):
        return super().loss(model, batch)["loss"] * (1 if self.step < 4 else float("nan"))


def test_max_skipped_failure_saves_and_keeps_the_previous_checkpoint(train):
    limits = ["train.max_skipped=1", "checkpoint.every=2", "checkpoint.keep=1"]
    with pytest.raises(Failure, match="all skipped"):
        train(*using(Diverging), *ARGUMENTS, *limits)
    assert train.last.checkpoints == ["step-000002", "step-000004"]
