"""Whether a monitored metric is minimised or maximised."""

import pytest

from launcher.base.errors import Refusal
from tests.support.ranks import plan_for


@pytest.mark.parametrize(
    ("metric", "direction"),
    [
        *(("eval_loss", "min"), ("eval_ema_val/loss", "min"), ("eval_reward_loss", "min")),
        *(("eval_wer", "min"), ("eval_accuracy", "max"), ("eval_val/MulticlassF1Score", "max")),
    ],
)
def test_direction_is_inferred_from_common_metric_names(metric, direction):
    assert plan_for(f"train.monitor={metric}").train.direction == direction


@pytest.mark.parametrize("metric", ["eval_mark", "eval_accuracy_error"])
def test_ambiguous_metric_name_needs_monitor_mode(metric):
    with pytest.raises(Refusal, match=r"train\.monitor_mode=max or"):
        plan_for(f"train.monitor={metric}")
