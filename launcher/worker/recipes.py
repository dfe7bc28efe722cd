"""Build a job's recipe, and open its data."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from torch import nn

from launcher import running
from launcher.base.attributes import MODULE_BOOKKEEPING
from launcher.base.errors import Refusal
from launcher.base.notices import notice
from launcher.data.generators import OwnGenerators
from launcher.data.opening import open_source
from launcher.data.order import Split
from launcher.data.overlap import Overlap
from launcher.data.seeding import adopt, derive, host_state, seed_host
from launcher.data.sources import Source
from launcher.distributed.world import World
from launcher.framework import FrameworkRecipe
from launcher.recipe import Recipe, check_attributes
from launcher.records.plan import Plan
from launcher.running import Kind


def begin_recipe(plan: Plan, log: Callable[[Kind, str, Any], None] = lambda *_: None) -> Recipe:
    """Build the job's recipe, with `context` pointing at the job."""
    running.begin(plan.run.path, plan.train.steps if plan.train.epochs is None else None, log)
    recipe = running.bindings.recipe = build_recipe(plan)
    return recipe


def build_recipe(plan: Plan) -> Recipe:
    settings = plan.settings
    adopt(None)
    seed_host(derive(settings.seed, "recipe"))
    recipe = settings.recipe.build(Recipe)  # type: ignore[type-abstract]
    check_attributes(recipe)
    if isinstance(recipe, FrameworkRecipe):
        recipe.plan = plan
    return recipe


def open_sources(plan: Plan, recipe: Recipe, data: World) -> tuple[Source, dict[str, Source]]:
    """The training data and the sets of held-out data by name, for one rank of the data axis."""
    settings, seed = plan.train, plan.settings.seed
    split = Split(settings.batch_size, settings.fixed_micro_batch, data.rank, data.size)
    seed_host(derive(seed, "data"))
    training = recipe.train_data()
    source = open_source(recipe, "train_data", training, split, seed, settings.shuffle, data)
    source.train(settings.drop_last)
    if (workers := source.workers(settings.workers)) < settings.workers:
        notice(
            "an iterable data set is read in order, by one of the train.workers."
            if workers
            else "ranks exchange the samples of a Mixture's streams, so it uses no train.workers."
        )
    sets = _held_out_sets(recipe, training, seed).items()
    return source, {name: open_held_out(plan, recipe, each, data) for name, each in sets}


def open_held_out(plan: Plan, recipe: Recipe, held_out: Any, data: World) -> Source:
    split = Split(plan.train.batch_size, plan.train.fixed_micro_batch, data.rank, data.size)
    if isinstance(recipe, FrameworkRecipe) and recipe.evaluates_alone:
        split = replace(split, rank=0, ranks=1)
    source = open_source(recipe, "eval_data", held_out, split, plan.settings.seed, False, data)
    source.weighs &= not isinstance(recipe, FrameworkRecipe)  # whose samples are whole batches
    return source


def _held_out_sets(recipe: Recipe, training: Any, seed: int) -> dict[str, Any]:
    """Under the seed of the training data, a `random_split` that is made in both methods gives
    parts that do not overlap. But samples that are drawn under it are a copy of the training data,
    so those are drawn again under a seed of their own.
    """

    def sets(purpose: str) -> tuple[dict[str, Any], bool]:
        seed_host(derive(seed, purpose))
        before, given = host_state(), recipe.eval_data()
        has_drawn = host_state() != before
        # A dictionary by number is an indexed data set.
        if isinstance(given, Mapping) and all(isinstance(key, str) for key in given):
            return dict(given), has_drawn
        return ({} if given is None else {"": given}), has_drawn

    shared, has_drawn = sets("data")
    if not (has_drawn and (repeats := (overlap := Overlap(training)).of(shared.values())).exceed()):
        return shared
    own, _ = sets("held-out data")
    return own if repeats.exceed(overlap.of(own.values())) else sets("data")[0]


def adopt_generators(
    recipe: Recipe, model: nn.Module, sources: list[Source]
) -> list[OwnGenerators]:
    """From now on, reseed the generators that the recipe, its model and its data keep.

    Returns them all, with those that the sources reseed themselves.
    """
    reserved = [generator for source in sources for generator in source.reserved_generators()]
    roots: dict[str, Any] = {
        "data": [source.data for source in sources],
        "self": dict(vars(recipe)),
    }
    roots |= {f"model.{name}": _plain_attributes(module) for name, module in model.named_modules()}
    adopt(own := OwnGenerators(roots, reserved))
    return [own, *(group for source in sources for group in source.stream_generators())]


def _plain_attributes(module: nn.Module) -> dict[str, Any]:
    return {name: each for name, each in vars(module).items() if name not in MODULE_BOOKKEEPING}


def check_same_data(source: Source, method: str, world: World) -> None:
    """Refuse an indexed data set that differs between the ranks. Streams are compared as read."""
    if world.size == 1 or source.size is None:
        return
    sizes, checksums = zip(*world.gather((source.size, source.checksum_of_samples())), strict=True)
    if len(set(sizes)) > 1 or len(set(checksums) - {None}) > 1:
        raise Refusal(
            f"the recipe's {method}() gives each rank a different data set, so some samples would "
            "be repeated and others never seen.\nReturn the whole data set in one fixed order: the "
            "launcher does the splitting and the shuffling."
        )
    if None in checksums:
        notice(
            f"the samples of {method}() draw on randomness of their own, so the run cannot be "
            "repeated or resumed exactly. Draw from a global generator, or from one that is an "
            "attribute of the data set."
        )
