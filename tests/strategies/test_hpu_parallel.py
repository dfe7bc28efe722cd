"""strategy=hpu_parallel, against a test double of Intel's Gaudi bridge."""

import json

import pytest

from tests.strategies.test_ddp import LINE, error_of
from tests.support.server import GAUDI, ROOT

pytestmark = pytest.mark.slow


@pytest.mark.cpu_only
def test_gaudi_bridge_is_initialised_and_stepped_in_order(cli, tmp_path):
    arguments = [*LINE, "strategy=hpu_parallel", "hardware=gaudi_double", "hardware.devices=2"]
    variables = {"PYTHONPATH": f"{ROOT}:{GAUDI}", "GAUDI_CALLS": str(tmp_path)}
    run = cli.train("run", *arguments, HLS_MODULE_ID="7", **variables)
    assert error_of(run) < 1e-5
    assert "HABANA_VISIBLE_MODULES" in str(run.record["notices"])
    for rank in range(2):
        calls = list(map(json.loads, (tmp_path / f"rank-{rank}.jsonl").read_text().splitlines()))
        assert [call["call"] for call in calls[:3]] == ["import core", "initialize", "hccl"]
        assert calls[1]["arguments"] == [2, rank, rank]
        assert calls[0]["environment"] == {
            "ID": str(rank),
            "RANK": str(rank),
            "HLS_MODULE_ID": None,
            "HCCL_DISTRIBUTED_BACKEND": "1",
            "PT_HPU_LAZY_MODE": "1",
        }
        # Nine steps of two backward passes and one update; two evaluation passes. Before
        # that and before the first two steps, nine passes look for a dependence on the split.
        assert [call["call"] for call in calls[3:]] == ["mark_step"] * (9 * 3 + 2 + 3 * 9)


def environment_around_a_rank(place):
    import os

    from gaudi_on_cpu import GaudiOnCPU

    before = dict(os.environ)
    with GaudiOnCPU().activate(place):
        during = os.environ["HCCL_DISTRIBUTED_BACKEND"]
    return during, dict(os.environ) == before


def test_gaudi_environment_variables_are_restored(pools):
    assert pools.call(1, environment_around_a_rank, hardware="gaudi_double") == [("1", True)]
