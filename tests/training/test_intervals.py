"""How often a run saves by itself, and which rank counts as slow."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from launcher.records.metrics import MetricsFile, read_rows
from launcher.training.checkpointing.interval import interim_seconds
from launcher.training.metrics.stragglers import excess_seconds

costs, times = st.floats(1e-3, 1e3), st.floats(0, 1e7)


@given(costs, times, st.integers(1, 100))
def test_calm_run_spends_at_most_a_hundredth_on_saves_and_faults_shorten_the_interval(
    cost, elapsed, faults
):
    calm = interim_seconds(cost, elapsed, 0)
    assert cost / calm <= 0.01 + 1e-12
    assert 9.99 * cost < interim_seconds(cost, elapsed, faults) < calm


def test_rank_with_more_tokens_is_not_slow_for_taking_longer():
    seconds = np.array([0.1, 0.2, 0.1, 0.2])
    assert (excess_seconds(seconds, np.array([5, 10, 5, 5.0])) > 0).tolist() == [0, 0, 0, 1]
    assert not excess_seconds(seconds / 100, np.ones(4)).any()


@given(st.integers(0, 7), st.integers(0, 7))
def test_survivors_rows_complete_the_log_once(tmp_path_factory, written, first_kept):
    rows = [{"step": step, name: 1.0} for step in (1, 2, 3) for name in ("loss", "eval_loss")]
    rows.append({"step": 4, "loss": 1.0})
    path = tmp_path_factory.mktemp("log") / "metrics.jsonl"
    file = MetricsFile(path, 0)
    for row in rows[:written]:
        file.append(row)
    for _ in range(2):
        file.close()
        file = MetricsFile(path, 4)
        file.catch_up(rows[min(first_kept, written) :])
    file.close()
    assert list(read_rows(path)) == rows
