import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from launcher.records.metrics import MetricsFile, read_rows


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return tmp_path_factory.mktemp("metrics") / "metrics.jsonl"


@given(st.integers(0, 30), st.integers(0, 30), st.integers(0, 20))
def test_metrics_keep_each_step_once_after_a_crash(file, written, step, torn):
    rows = [{"step": n, "padding": "x" * 5000} for n in range(1, written + 1)]
    file.write_text("".join(json.dumps(row) + "\n" for row in rows) + '{"step": 99, "loss"'[:torn])
    metrics = MetricsFile(file, step)
    metrics.append({"step": step + 1})
    metrics.close()
    assert list(read_rows(file)) == [*rows[:step], {"step": step + 1}]
