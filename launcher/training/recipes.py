"""Build a job's recipe, and open its data."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import nn

from launcher import running
from launcher.base.errors import Refusal
from launcher.base.notices import notice
from launcher.data.opening import open_source
from launcher.data.order import Split
from launcher.data.seeding import derive, seed_host
from launcher.data.sources import Source
from launcher.distributed.world import World
from launcher.recipe import Recipe
from launcher.running import Kind
from launcher.runs.plan import Plan
from launcher.training.guest import Guest

_ALWAYS_CALLED = (
    *("model", "train_data", "loss", "eval_data", "weight", "collate"),
    *("prepare", "parameter_groups", "blocks", "export"),
)


def begin_recipe(plan: Plan, log: Callable[[Kind, str, Any], None] = lambda *_: None) -> Recipe:
    """Build the job's recipe, with `context` pointing at the job."""
    built: list[Recipe] = []
    steps = plan.train.steps if plan.train.epochs is None else None
    running.begin(plan.run.path, steps, lambda: built[0].step if built else 0, log)
    built.append(build_recipe(plan))
    return built[0]


def build_recipe(plan: Plan) -> Recipe:
    settings = plan.settings
    seed_host(derive(settings.seed, "recipe"))
    recipe = settings.recipe.build(Recipe)  # type: ignore[type-abstract]
    check_attributes(recipe)
    if isinstance(recipe, Guest):
        recipe.plan = plan
    return recipe


def check_attributes(recipe: Recipe, called: Sequence[str] = _ALWAYS_CALLED) -> None:
    """Refuse an attribute that hides a method which the launcher is going to call."""
    for name in called:
        value = getattr(recipe, name)
        # A module can be called, but a network or one of torch's criteria is not such a method.
        is_network = isinstance(value, nn.Module) and name in ("model", "blocks")
        is_criterion = name == "loss" and type(value).__module__.startswith("torch.nn.")
        if not callable(value) or is_network or is_criterion:
            raise Refusal(
                f"{type(recipe).__name__} sets self.{name} to a {type(value).__name__}, which "
                f"hides the method Recipe.{name}().\nGive the attribute another name."
            )
    if type(recipe.step) is not int or recipe.step:
        notice(
            f"{type(recipe).__name__} sets self.step, which the launcher overwrites with the "
            "current step. Give the attribute another name."
        )


def open_sources(plan: Plan, recipe: Recipe, data: World) -> tuple[Source, dict[str, Source]]:
    """The training data and the sets of held-out data by name, for one rank of the data axis."""
    settings, seed = plan.train, plan.settings.seed
    split = Split(settings.batch_size, settings.fixed_micro_batch, data.rank, data.size)
    # The same seed for both, so that a random_split made in each gives parts that do not overlap.
    seed_host(derive(seed, "data"))
    source = open_source(
        recipe, "train_data", recipe.train_data(), split, seed, settings.shuffle, data
    )
    source.train(settings.drop_last)
    if source.workers(settings.workers) < settings.workers:
        notice("an iterable data set is read in order, by one of the train.workers.")
    seed_host(derive(seed, "data"))
    held_out = recipe.eval_data()
    # A dictionary by number is an indexed data set.
    is_named = isinstance(held_out, Mapping) and all(isinstance(key, str) for key in held_out)
    sets: Any = held_out if is_named else {} if held_out is None else {"": held_out}
    return source, {
        name: open_source(recipe, "eval_data", each, split, seed, False, data)
        for name, each in sets.items()
    }


def check_same_data(source: Source, method: str, world: World) -> None:
    """Refuse an indexed data set that differs between the ranks. Streams are compared as read."""
    if world.size == 1 or source.size is None:
        return
    sizes, checksums = zip(*world.gather((source.size, source.sample_fingerprint())), strict=True)
    if len(set(sizes)) > 1 or len(set(checksums) - {None}) > 1:
        raise Refusal(
            f"the recipe's {method}() gives each rank a different data set, so some samples would "
            "be repeated and others never seen.\nReturn the whole data set in one fixed order: the "
            "launcher does the splitting and the shuffling."
        )
    if None in checksums:
        notice(
            f"the samples of {method}() draw on randomness of their own, so the run cannot be "
            "repeated or resumed exactly. Use the global generators of torch, random or numpy."
        )
