"""Skipped steps and loss scaling, where no engine is needed."""

import pytest

from launcher.base.errors import Failure


def test_too_many_skipped_steps_fail_the_run(train):
    with pytest.raises(Failure, match="last 5 steps were all skipped"):
        train("recipe=line", "optimizer=sgd", "optimizer.lr=1e30", "train.max_skipped=5")


def test_fp16_finds_its_scale_however_many_skips_that_takes(train):
    run = train("recipe=line", "precision=16", f"precision.initial_scale={2**50}", "train.steps=50")
    assert run.column("skipped")[:30] == [True] * 30 and run.record["updates"] > 5
    assert len(set(run.column("lr")[:30])) == 1
