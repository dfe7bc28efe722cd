"""Asynchronous saves give the same checkpoints and guarantees as blocking ones."""

import errno
import json
import os
import threading
import time

import pytest
import torch

from launcher.base.errors import Failure
from launcher.checkpoints import store
from launcher.running import context
from launcher.training.checkpointing import checkpointer as checkpointer
from tests import recipes
from tests.hazards import using
from tests.support.cells import engines, over
from tests.support.plain import Setting
from tests.support.results import assert_identical

pytestmark = pytest.mark.slow

WRITE, FREE = store.write_tensors, checkpointer.free_host_memory


class SlowDisk(recipes.Normed):
    """The last rank's save of step 2 lasts until step `until`, and may then find the disk full."""

    def __init__(self, until=5, fails=False, raises_at=None, free=None):
        super().__init__(size=32)
        self.until, self.fails, self.raises_at = until, fails, raises_at
        store.write_tensors = self.write
        checkpointer.free_host_memory = FREE if free is None else lambda *_, **__: free

    def write(self, path, *rest):
        is_last = int(os.environ["RANK"]) == int(os.environ["WORLD_SIZE"]) - 1
        is_background = threading.current_thread() is not threading.main_thread()
        if is_last and is_background and "step-000002" in str(path):
            while self.step < self.until:
                time.sleep(0.01)
            time.sleep(0.2)
            if self.fails:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return WRITE(path, *rest)

    def loss(self, model, batch):
        if self.step == self.raises_at and os.environ["RANK"] == "0":
            raise ZeroDivisionError
        saved = len(list(context.folder.glob("checkpoints/step-*")))
        return {**super().loss(model, batch), "saved": saved}

    def export(self, model, folder):
        store.write_tensors, checkpointer.free_host_memory = WRITE, FREE  # for the pool's next run


SLOW = [*using(SlowDisk), *Setting("adamw", batch_size=8).overrides(), "checkpoint.every=2"]


def tensors_in(run, step):
    manifest = json.loads((run.path / f"checkpoints/step-{step:06d}/manifest.json").read_text())
    return manifest["files"], manifest["optimizer_scalars"], manifest["position"]


@pytest.mark.matrix(but=["fsdp*x2-cuda", "gemini*x1-cpu"])
@over(ranks=[1, 2], keep=engines("32", "16"))
def test_training_continues_during_a_save_and_the_checkpoint_is_unaffected(train, cell, ranks):
    arguments = [*SLOW, *cell.overrides(), "checkpoint.keep=9", "+recipe.until=4"]
    run = train(*arguments, ranks=ranks)
    waited = train(*arguments, "checkpoint.background=false", ranks=ranks)
    assert run.column("saved")[2:4] == [0, 0] and waited.column("saved")[2:4] == [1, 1]
    assert run.checkpoints == waited.checkpoints
    assert [tensors_in(run, n) for n in (2, 4, 6)] == [tensors_in(waited, n) for n in (2, 4, 6)]
    assert_identical(run.weights, waited.weights)


def test_background_and_blocking_saves_keep_the_same_checkpoints(train):
    arguments = [*SLOW, "+recipe.until=0", "train.eval_every=1", "checkpoint.keep=1"]
    arguments += ["train.monitor_mode=max"]
    run = train(*arguments, ranks=2)
    assert len(run.checkpoints) == 2
    assert run.checkpoints == train(*arguments, "checkpoint.background=false", ranks=2).checkpoints


def test_stop_waits_for_a_pending_save(train):
    run = train(*SLOW, "+recipe.until=3", ranks=2, stop_after=3)
    assert (run.record["state"], run.checkpoints) == ("stopped", ["step-000002", "step-000003"])
    resumed = train(*SLOW, "+recipe.until=3", ranks=2, resume=run)
    assert_identical(resumed.weights, train(*SLOW, "+recipe.until=3", ranks=2).weights)


def test_error_on_another_rank_waits_for_a_pending_save(train):
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        train(*SLOW, "+recipe.until=3", "+recipe.raises_at=3", ranks=2)
    assert (train.last.checkpoints, train.last.record["saved_step"]) == (["step-000002"], 2)


@pytest.mark.parametrize("ranks", [1, 2])
def test_failed_write_fails_the_run_after_one_more_save(train, ranks):
    with pytest.raises(Failure, match="step-000002 could not be written: No space left"):
        train(*SLOW, "+recipe.until=3", "+recipe.fails=true", ranks=ranks)
    assert train.last.checkpoints in (["step-000003"], ["step-000004"])
    assert not list(train.last.path.glob("checkpoints/.step-*"))


def test_free_host_memory_can_account_for_peak_usage():
    torch.ones(100 * 10**6)
    now, at_peak = (FREE(1, at_peak=peak) for peak in (False, True))
    assert now - at_peak > 300e6


class Stuck(recipes.Line):
    def loss(self, model, batch):
        (context.folder / "checkpoints/.step-000001.old/in-the-way").mkdir(
            parents=True, exist_ok=True
        )
        return super().loss(model, batch)


def test_failure_to_prune_a_checkpoint_is_raised_on_all_ranks(train):
    with pytest.raises(Failure, match="step 3 is saved, but the older ones remain"):
        train(*using(Stuck), "checkpoint.every=1", ranks=2)
    assert train.last.checkpoints[-1] in ("step-000003", "step-000004")


def test_save_blocks_when_host_memory_is_short_unless_background_is_forced(train):
    run = train(*SLOW, "+recipe.until=4", "+recipe.free=100")
    assert run.column("saved")[2] == 1
    assert any("training waits for each save" in notice for notice in run.record["notices"])
    told = train(*SLOW, "+recipe.until=4", "+recipe.free=100", "checkpoint.background=true")
    assert told.column("saved")[2] == 0
