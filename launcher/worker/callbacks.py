"""Build a job's callbacks."""

from collections.abc import Callable, Sequence
from functools import partial

from launcher.callback import Callback
from launcher.data.seeding import derive, seed_host
from launcher.framework import FRAMEWORK_CALLBACK, FrameworkRecipe, Runtime, is_launchers
from launcher.optim.phase import Phase
from launcher.training.full_weights import FullWeights
from launcher.training.runner import ModelRunner
from launcher.training.sync import on_all_ranks


def framework_callbacks(runner: ModelRunner, phases: Sequence[Phase]) -> dict[str, Callback]:
    """The callback that a `FrameworkRecipe` brings, by name. Other recipes bring none."""
    if not isinstance(runner.recipe, FrameworkRecipe):
        return {}
    weights = FullWeights(runner)

    def with_weights(name: str, function: Callable[[], None]) -> None:
        weights.run(name, partial(on_all_ranks, runner.world, function), set(runner.layout.shapes))

    runtime = Runtime(
        data=runner.world.data,
        optimizers=[optimizer for phase in phases for optimizer in phase.optimizers],
        shards_weights="weights" in runner.strategy.capabilities.shards,
        with_weights=with_weights,
    )
    return {FRAMEWORK_CALLBACK: runner.recipe.attach(runtime)}


def configured_callbacks(runner: ModelRunner) -> dict[str, Callback]:
    """Those of the `callbacks` key, in its order, apart from another framework's."""
    callbacks = {}
    for name, target in runner.settings.callback_targets().items():
        if is_launchers(target):
            seed_host(derive(runner.settings.seed, "callback", name))
            callbacks[name] = target.build(Callback)
    return callbacks
