"""`train.monitor`: the best checkpoint, an early end and a plateau."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import get_wsd_schedule

from launcher import Recipe, phase
from launcher.base.errors import Failure, Refusal
from launcher.schedules import Plateau, Stall, WarmupStableDecay
from tests.contract.test_resume import without_timing
from tests.research import Research
from tests.support.ranks import plan_for
from tests.support.results import assert_identical

MARKS = [1, 2, 5, 4, 3, math.nan, 4, 5, 6, 2]
SCRIPTED = ["recipe=line", f"recipe._target_={__name__}.Scripted", "train.steps=10"]
WATCHED = [*SCRIPTED, "train.eval_every=1", "train.monitor=eval_mark", "train.monitor_mode=max"]


class Scripted(Research):
    def predict(self, model, batch):
        return batch[2]

    def score(self, predictions):
        return {"mark": MARKS[self.step - 1]}


def test_a_run_ends_early_and_leaves_its_best_weights(train):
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
def test_a_stop_at_any_moment_changes_neither_the_end_nor_the_rates(train, stop_after):
    arguments = [*WATCHED, "train.patience=5", "scheduler=plateau", "scheduler.patience=1"]
    whole = train(*arguments)
    assert whole.column("lr") == [1e-3] * 5 + [5e-4] * 2 + [2.5e-4]
    resumed = train(*arguments, resume=train(*arguments, stop_after=stop_after))
    assert without_timing(resumed.rows) == without_timing(whole.rows)
    assert_identical(resumed.weights, whole.weights)


class Lossless(Scripted):
    loss = Recipe.loss

    @phase("head")
    def fit(self, model, batch):
        return Research.loss(self, model, batch)


def test_patience_does_not_wait_on_a_loss_that_is_never_evaluated(train):
    job = [*SCRIPTED, f"recipe._target_={__name__}.Lossless", "train.eval_every=1"]
    with pytest.raises(Failure, match="monitor=eval_loss is not among"):
        train(*job, "train.patience=2")
    assert train(*job).record["step"] == 10


def test_a_mistyped_metric_is_named_and_costs_no_step(train):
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
        (["checkpoint.export=best", f"recipe._target_={__name__}.Blind"], "no eval_data"),
    ],
)
def test_what_could_not_follow_a_metric_is_refused(train, overrides, cause):
    with pytest.raises(Refusal, match=cause):
        train(*SCRIPTED, *overrides)


class Blind(Research):
    def eval_data(self):
        return None


def optimizer():
    return torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1.0)


@given(st.lists(st.floats(0.1, 2) | st.just(1.0)), st.integers(0, 3), st.sampled_from([0, 0.1]))
def test_a_plateau_is_torchs(costs, patience, threshold):
    plateau, stall = Plateau(0.3, patience, threshold, final_ratio=0.01), Stall()
    theirs = torch.optim.lr_scheduler.ReduceLROnPlateau(
        optimizer(), factor=0.3, patience=patience, threshold=threshold, min_lr=0.01
    )
    for cost in costs:
        theirs.step(cost)
        stall = plateau.after(stall, cost)
        assert stall.ratio == pytest.approx(theirs.get_last_lr()[0])


@given(
    st.integers(0, 9),
    st.integers(0, 9),
    st.integers(1, 9),
    st.sampled_from(["linear", "cosine", "1-sqrt"]),
)
def test_wsd_is_that_of_transformers_after_the_warm_up(warmup, stable, decay, shape):
    total = warmup + stable + decay
    ours = WarmupStableDecay(decay, shape, warmup_steps=warmup, final_ratio=0.1)
    theirs = get_wsd_schedule(optimizer(), warmup, decay, total, decay_type=shape, min_lr_ratio=0.1)
    for updates in range(warmup, total):
        assert ours.factor(updates, total) == pytest.approx(theirs.lr_lambdas[0](updates))


@pytest.mark.parametrize(
    ("metric", "direction"),
    [
        *(("eval_loss", "min"), ("eval_ema_val/loss", "min"), ("eval_reward_loss", "min")),
        *(("eval_wer", "min"), ("eval_accuracy", "max"), ("eval_val/MulticlassF1Score", "max")),
    ],
)
def test_a_usual_name_says_which_values_are_better(metric, direction):
    assert plan_for(f"train.monitor={metric}").train.direction == direction


@pytest.mark.parametrize("metric", ["eval_mark", "eval_accuracy_error"])
def test_any_other_name_needs_a_mode(metric):
    with pytest.raises(Refusal, match=r"train\.monitor_mode=max or"):
        plan_for(f"train.monitor={metric}")
