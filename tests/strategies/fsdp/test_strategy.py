"""FSDP's own options: hybrid sharding and its mixed-precision policy."""

import pytest
import torch

from tests import recipes
from tests.contract.test_placement import elements_held
from tests.support.cells import Cell, accepts
from tests.support.plain import Setting, plain_run
from tests.support.results import update_error

if accepts(Cell("fsdp", "32")):

    @pytest.mark.slow
    def test_hybrid_sharding_replicates_across_nodes(train):
        arguments = ["recipe=tangle", *Setting("adamw").overrides(), "strategy=fsdp"]
        arguments.append("strategy.hybrid=true")
        stopped = train(*arguments, ranks=4, nodes=2, stop_after=4, measure=elements_held)
        moments = [steps[-1][1] for steps in stopped.measured]
        assert moments[:2] == moments[2:] and sum(moments[:2]) < stopped.record["parameters"]
        run = train(*arguments, ranks=4, nodes=2, resume=stopped)
        expected = plain_run(recipes.Tangle, Setting("adamw"))
        assert update_error(run.weights, expected.weights, expected.initial) < 1e-5

    def test_param_reduce_and_buffer_dtypes_reach_the_policy(train):
        key = "strategy.precision_plugin"
        dtypes = [f"{key}.param_dtype=float32", f"{key}.reduce_dtype=bfloat16"]
        dtypes.append(f"{key}.buffer_dtype=bfloat16")
        arguments = ["recipe=line", *Setting().overrides(), "strategy=fsdp", "precision=bf16"]
        run = train(*arguments, *dtypes, ranks=2, measure=fsdp_dtypes)
        assert run.measured[0][0] == (torch.float32, torch.bfloat16, torch.bfloat16)
        assert sum("rounds values" in notice for notice in run.record["notices"]) == 2


def fsdp_dtypes(strategy):
    policy = strategy.module._get_fsdp_state()._mp_policy
    return policy.param_dtype, policy.reduce_dtype, strategy.place_buffer(torch.ones(1)).dtype
