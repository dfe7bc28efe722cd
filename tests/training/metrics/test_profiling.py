"""Profiles and FLOP counts are correct, and do not change the training."""

import json

import pytest

from launcher.base.errors import Refusal
from tests import wide
from tests.hazards import using
from tests.support.cells import engines, over
from tests.support.plain import Setting
from tests.support.ranks import plan_for
from tests.support.results import assert_identical

pytestmark = pytest.mark.slow

GPT = [*using(wide.Gpt), *Setting("adamw", batch_size=8, steps=5).overrides()]


# For one sample: 6 per weight of a product and token, and 12 per layer, pair of tokens and width.
FLOPS = 6 * 6 * (2 * 12 * 16**2 + 16 * 12) + 12 * 2 * 6**2 * 16


def first_flops(run, ranks=1):
    row = run.rows[0]
    return row["tflops"] * 1e12 * ranks / row["samples_per_s"]


class Uniform(wide.Gpt):
    def weight(self, batch):
        return batch[0].numel()


@pytest.mark.matrix(but=["ddp*cpu"])
@over(ranks=[2], keep=engines("32", "16"))
def test_profile_and_flop_count_are_correct_and_leave_the_weights_unchanged(train, cell, ranks):
    arguments = [*GPT, *using(Uniform), *cell.overrides(), "train.activation_checkpointing=true"]
    run = train(*arguments, "hardware.peak_tflops=2", "train.profile=[2,3]", ranks=ranks)
    assert_identical(run.weights, train(*arguments, ranks=ranks).weights)
    assert first_flops(run, ranks) == pytest.approx(FLOPS)
    assert run.column("mfu") == pytest.approx([tflops / 2 for tflops in run.column("tflops")])
    for rank in range(ranks):
        events = json.loads((run.path / f"profile/rank-{rank}.json").read_text())["traceEvents"]
        names = {event.get("name", "") for event in events}
        assert {name for name in names if name.startswith("step ")} == {"step 2", "step 3"}
    summary = (run.path / "profile/summary.txt").read_text()
    assert "Steps 2 to 3" in summary and "aten::mm" in summary


@pytest.mark.matrix
def test_flop_count_is_the_same_with_compile(train):
    arguments = [*GPT, *using(Uniform), "train.compile=true"]
    run = train(*arguments, "hardware.peak_tflops=2")
    assert first_flops(run) == pytest.approx(FLOPS)
    assert_identical(run.weights, train(*arguments).weights)


@pytest.mark.cpu_only  # a GPU's peak is known by its name
def test_unknown_peak_logs_no_mfu_and_profile_range_is_checked(train):
    run = train(*GPT, "train.profile=9")
    assert run.column("mfu") == [] and not (run.path / "profile").exists()
    assert any("after the run's last step" in notice for notice in run.record["notices"])
    assert (
        "Steps 4 to 5"
        in (train(*GPT, "train.profile=[4,9]").path / "profile/summary.txt").read_text()
    )
    with pytest.raises(Refusal, match="the first and the last"):
        plan_for("train.profile=[3,2]")
