"""Score the weights that a completed run exports on its test set, if its recipe asks for that."""

from collections.abc import Callable

from launcher.base.notices import notice
from launcher.checkpoints.store import Store
from launcher.data.sources import Source
from launcher.framework import FrameworkRecipe
from launcher.records.metrics import Row, finite_or_none
from launcher.records.plan import Plan
from launcher.training.checkpointing.loading import load_weights
from launcher.training.evaluation.evaluator import Evaluator
from launcher.training.runner import ModelRunner
from launcher.worker.export import exported_checkpoint
from launcher.worker.recipes import open_held_out


def score_test_set(
    plan: Plan,
    runner: ModelRunner,
    store: Store,
    build_evaluator: Callable[[dict[str, Source]], Evaluator],
) -> Row:
    """All ranks must call it, once the last checkpoint is written: it overwrites the weights."""
    recipe = runner.recipe
    if plan.trial or not isinstance(recipe, FrameworkRecipe):
        return {}
    try:
        if (data := recipe.test_data()) is None:
            return {}
        evaluator = build_evaluator({"": open_held_out(plan, recipe, data, runner.world.data)})
        evaluator.phases, evaluator.ema = [], None  # the checkpoint gives the weights to evaluate
        runner.strategy.settle()
        load_weights(runner, exported_checkpoint(plan, store))
        names = finite_or_none(evaluator(is_saved=True)).items()
    except Exception:
        notice(
            "the training is complete and saved, and only its test is not. `resume` tests again "
            "and exports, and with recipe.test=false it only exports."
        )
        raise
    return {_of_test(name.removeprefix("eval_")): value for name, value in names}


def _of_test(name: str) -> str:
    """No name may be that of a validation's metric."""
    return f"eval_{name}" if name.startswith("test") else f"eval_test_{name}"
