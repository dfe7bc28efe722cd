import pytest

from launcher.base.errors import Failure, Refusal
from tests import recipes
from tests.support.plain import Setting, plain_run
from tests.support.ranks import plan_for
from tests.support.results import update_error

HOOKS = "torch.distributed.algorithms.ddp_comm_hooks"
LINE = ["recipe=line", *Setting(micro_batch_size=2).overrides()]


def error_of(run, recipe=recipes.Line, **arguments):
    expected = plain_run(recipe, Setting(), **arguments)
    return update_error(run.weights, expected.weights, expected.initial)


def test_unused_parameter_raises_with_find_unused_parameters_off(train):
    arguments = [*LINE, "recipe=unused", "+recipe.special=12"]
    with pytest.raises(Failure, match="find_unused_parameters"):
        train(*arguments, "strategy.find_unused_parameters=false", ranks=2)


def test_static_graph_allows_unused_parameters_and_raises_if_the_graph_changes(train):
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
def test_lossy_comm_hook_takes_effect_and_gets_a_notice(train, hook):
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


def test_comm_state_without_a_comm_hook_is_refused():
    with pytest.raises(Refusal, match="belong to a hook"):
        plan_for(f"strategy.comm_state._target_={HOOKS}.powerSGD_hook.PowerSGDState")
