import json

import pytest

from launcher.base.errors import Failure, Refusal
from tests import recipes
from tests.support.plain import Setting, plain_run
from tests.support.ranks import plan_for
from tests.support.results import update_error
from tests.support.server import GAUDI, ROOT

HOOKS = "torch.distributed.algorithms.ddp_comm_hooks"
LINE = ["recipe=line", *Setting(micro_batch_size=2).overrides()]


def error_of(run, recipe=recipes.Line, **arguments):
    expected = plain_run(recipe, Setting(), **arguments)
    return update_error(run.weights, expected.weights, expected.initial)


def test_with_finding_switched_off_an_unused_parameter_is_named(train):
    arguments = [*LINE, "recipe=unused", "+recipe.special=12"]
    with pytest.raises(Failure, match="find_unused_parameters"):
        train(*arguments, "strategy.find_unused_parameters=false", ranks=2)


def test_a_static_graph_turns_finding_off_and_must_be_static(train):
    static = ["strategy.static_graph=true", "strategy.find_unused_parameters=true"]
    run = train(*LINE, "recipe=unused", *static, ranks=2)
    assert error_of(run, recipes.Unused) < 1e-5
    with pytest.raises(Failure, match="graph is not static"):
        train(*LINE, "recipe=unused", "+recipe.special=12", *static, ranks=2)


@pytest.mark.parametrize(
    "hook",
    [
        [f"strategy.comm_hook._target_={HOOKS}.default_hooks.fp16_compress_hook"],
        [
            f"strategy.comm_hook._target_={HOOKS}.default_hooks.allreduce_hook",
            f"strategy.comm_wrapper._target_={HOOKS}.default_hooks.fp16_compress_wrapper",
        ],
    ],
    ids=["hook", "wrapper"],
)
def test_a_lossy_hook_runs_and_says_so(train, hook):
    run = train(*LINE, *hook, ranks=2)
    assert 1e-5 < error_of(run) < 5e-3
    assert "may change the arithmetic" in run.record["notices"][0]


def weights_now(strategy):
    return [parameter.tolist() for parameter in strategy.parameters.values()]


def test_post_local_sgd_drifts_apart_and_is_averaged(train):
    run = train(
        *LINE,
        f"strategy.comm_hook._target_={HOOKS}.post_localSGD_hook.post_localSGD_hook",
        f"strategy.comm_state._target_={HOOKS}.post_localSGD_hook.PostLocalSGDState",
        *("+strategy.comm_state.start_localSGD_iter=2", "strategy.model_averaging_period=3"),
        ranks=2,
        measure=weights_now,
    )
    same = [ours == theirs for ours, theirs in zip(*run.measured, strict=True)]
    assert same == [True, True, True, False, False, True, False, False, True]


def test_a_state_without_its_hook_is_refused():
    with pytest.raises(Refusal, match="belong to a hook"):
        plan_for(f"strategy.comm_state._target_={HOOKS}.powerSGD_hook.PowerSGDState")


@pytest.mark.cpu_only
def test_gaudi_gets_its_calls_in_order(cli, tmp_path):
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
        # Nine steps of two backward passes and one update; two slots of evaluation. Before
        # either, nine passes see whether the loss depends on the split.
        assert [call["call"] for call in calls[3:]] == ["mark_step"] * (9 * 3 + 2 + 2 * 9)


def environment_around_a_rank(place):
    import os

    from gaudi_on_cpu import GaudiOnCPU

    before = dict(os.environ)
    with GaudiOnCPU().activate(place):
        during = os.environ["HCCL_DISTRIBUTED_BACKEND"]
    return during, dict(os.environ) == before


def test_gaudi_variables_are_put_back(pools):
    assert pools.call(1, environment_around_a_rank, hardware="gaudi_double") == [("1", True)]
