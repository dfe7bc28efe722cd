"""`train.monitor`: the best checkpoint, early stopping and the plateau scheduler."""

import math

import pytest

from launcher import Recipe, phase
from launcher.base.errors import Failure, Refusal
from tests.contract.test_resume import without_timing
from tests.research import Research
from tests.support.results import assert_identical

pytestmark = pytest.mark.slow

MARKS = [1, 2, 5, 4, 3, math.nan, 4, 5, 6, 2]
SCRIPTED = ["recipe=line", f"recipe._target_={__name__}.Scripted", "train.steps=10"]
WATCHED = [*SCRIPTED, "train.eval_every=1", "train.monitor=eval_mark", "train.monitor_mode=max"]


class Scripted(Research):
    def predict(self, model, batch):
        return batch[2]

    def score(self, predictions):
        return {"mark": MARKS[self.step - 1]}


@pytest.mark.gpu_too
def test_early_stopping_ends_the_run_and_exports_the_best_weights(train):
    arguments = [*WATCHED, "scheduler=constant", "checkpoint.export=best", "checkpoint.keep=1"]
    run = train(*arguments, "train.patience=4", "strategy=fsdp", ranks=2)
    record = run.record
    assert (record["state"], record["step"], record["exported_step"]) == ("completed", 7, 3)
    assert "no gain in eval_mark for 4" in record["reason"]
    assert run.checkpoints == ["step-000003", "step-000007"]
    shorter = train(*arguments, "train.steps=3", "strategy=fsdp", ranks=2)
    assert_identical(run.weights, shorter.weights)

    assert train(*arguments, "train.patience=4", resume=run).record["step"] == 7
    record = train(*arguments, "train.patience=6", resume=run).record
    assert (record["step"], record["exported_metrics"]["eval_mark"]) == (10, 6)


@pytest.mark.parametrize("stop_after", range(9, 15))
def test_resume_from_any_step_keeps_early_stopping_and_plateau_state(train, stop_after):
    arguments = [*WATCHED, "train.patience=5", "scheduler=plateau", "scheduler.patience=1"]
    whole = train(*arguments)
    assert whole.column("lr") == [1e-3] * 5 + [5e-4] * 2 + [2.5e-4]
    resumed = train(*arguments, resume=train(*arguments, stop_after=stop_after))
    assert without_timing(resumed.rows) == without_timing(whole.rows)
    assert_identical(resumed.weights, whole.weights)


class WithoutLoss(Scripted):
    loss = Recipe.loss

    @phase("head")
    def fit(self, model, batch):
        return Research.loss(self, model, batch)


def test_patience_raises_if_the_monitored_loss_is_never_evaluated(train):
    job = [*SCRIPTED, f"recipe._target_={__name__}.WithoutLoss", "train.eval_every=1"]
    with pytest.raises(Failure, match="monitor=eval_loss is not among"):
        train(*job, "train.patience=2")
    assert train(*job).record["step"] == 10


def test_mistyped_metric_raises_and_loses_no_step(train):
    with pytest.raises(Failure, match="Did you mean eval_mark"):
        train(*SCRIPTED, "train.eval_every=4", "train.monitor=eval_marc", "train.monitor_mode=max")
    assert train(*WATCHED, resume=train.last).record["first_step"] == 4


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        (["train.patience=2"], "Set train.eval_every"),
        (["scheduler=plateau"], "Set train.eval_every"),
        (["train.monitor=mark"], "train.monitor=eval_mark"),
        (["checkpoint.export=best", "checkpoint.keep_best=false"], "keep_best=true"),
        (["checkpoint.export=best", f"recipe._target_={__name__}.WithoutEvalData"], "no eval_data"),
    ],
)
def test_settings_that_need_a_missing_metric_are_refused(train, overrides, cause):
    with pytest.raises(Refusal, match=cause):
        train(*SCRIPTED, *overrides)


class WithoutEvalData(Research):
    def eval_data(self):
        return None
