"""One rank's work from start to end: build the parts, restore, loop, export."""

import math
import platform
from collections.abc import Callable
from contextlib import closing
from typing import Any

from launcher import __version__
from launcher.checkpoints.restore import restore
from launcher.checkpoints.saver import Saver
from launcher.data.order import Position, Split
from launcher.data.seeding import derive, seed_host
from launcher.data.sources import IterableSource, Source, open_source
from launcher.distributed.world import World
from launcher.hardware.heap import release_freed_memory
from launcher.plugins import build_plugin, installed_version
from launcher.recipe import Recipe, defines
from launcher.runs.folder import now
from launcher.runs.plan import Plan
from launcher.runs.settings import TrainSettings
from launcher.strategies import Strategy
from launcher.training.evaluation import Evaluation
from launcher.training.export import export_model, write_weights
from launcher.training.learner import Learner
from launcher.training.loop import Loop
from launcher.training.optimizer import start_schedule
from launcher.training.reporter import Reporter
from launcher.training.update import Update
from launcher.training.watchdog import Watchdog

_LIBRARIES = ("torch", "hydra-core", "safetensors", "submitit", "deepspeed", "colossalai")


def train(
    plan: Plan, strategy: Strategy, world: World, watchdog: Watchdog, stop_asked: Callable[[], bool]
) -> str:
    """Returns the state in which the run ends: completed or stopped."""
    settings = plan.train
    recipe = build_recipe(plan.config)
    with watchdog.paused():
        if world.rank == 0:
            recipe.prepare()
        world.barrier()
    source, eval_source = open_sources(plan, recipe, world)
    learner = Learner(plan, recipe, strategy, world)
    release_freed_memory()  # the model as the recipe built it
    watchdog.beat()
    saver = Saver(plan, learner, source.size, watchdog.beat)
    progress = restore(plan, learner, saver, watchdog.beat)
    with watchdog.paused():  # it may have to count a stream
        last_step = _last_step(settings, source, progress.step, progress.position)
    saver.last_step = last_step = world.broadcast(last_step)
    progress.check_length(last_step, plan)
    evaluation = Evaluation(learner, eval_source, settings.workers) if eval_source else None
    schedule = start_schedule(
        plan.config["scheduler"], strategy.optimizer, progress.updates, last_step
    )
    if world.rank == 0:
        plan.adopt()
        plan.run.update(last_step=last_step, first_step=progress.step, **_what_runs(plan, learner))

    def should_stop() -> bool:
        watchdog.beat()
        return stop_asked()

    with closing(Reporter(plan, learner, progress, last_step)) as reporter:
        update = Update(learner, settings, schedule)
        finished = Loop(
            settings,
            learner,
            source,
            update,
            evaluation,
            saver,
            reporter,
            progress,
            last_step,
            should_stop,
        ).run()
    peak = max(world.gather(strategy.hardware.peak_memory()))
    strategy.teardown()
    with watchdog.paused():
        if world.rank == 0:
            plan.run.update(peak_memory=peak)
        if world.rank == 0 and finished and not plan.training_only:
            write_weights(saver.latest(), plan.run.path)
            if defines(recipe, "export"):
                recipe.step = progress.step
                export_model(recipe, plan.config["seed"], saver.latest(), plan.run.path)
        world.barrier()
    return "completed" if finished else "stopped"


def build_recipe(config: dict[str, Any]) -> Recipe:
    seed_host(derive(config["seed"], "recipe"))
    return build_plugin("recipe", config["recipe"], Recipe)  # type: ignore[type-abstract]


def open_sources(plan: Plan, recipe: Recipe, world: World) -> tuple[Source, Source | None]:
    settings, seed = plan.train, plan.config["seed"]
    split = Split(settings.batch_size, settings.micro_batch_size, world.rank, world.size)
    # The same seed for both, so that a random_split made in each gives parts that do not overlap.
    seed_host(derive(seed, "data"))
    source = open_source(recipe, "train_data", recipe.train_data(), split, seed, settings.shuffle)
    if isinstance(source, IterableSource) and settings.workers > 1:
        plan.notice("an iterable data set is read in order, by one of the train.workers.")
    seed_host(derive(seed, "data"))
    held_out = None if plan.training_only else recipe.eval_data()
    if held_out is None:
        return source, None
    return source, open_source(recipe, "eval_data", held_out, split, seed, shuffle=False)


def _last_step(settings: TrainSettings, source: Source, step: int, at: Position) -> int:
    if settings.epochs is None:
        assert settings.steps is not None
        return settings.steps
    size, batch = source.count(), settings.batch_size
    rest_of_epoch = -(-(size - at.offset) // batch)
    return step + rest_of_epoch + (settings.epochs - at.epoch - 1) * -(-size // batch)


def _what_runs(plan: Plan, learner: Learner) -> dict[str, Any]:
    strategy = learner.strategy
    versions = {name: installed_version(name) for name in _LIBRARIES}
    return {
        **plan.headline(),
        "overrides": plan.overrides,
        "started": now(),
        "master_dtype": str(strategy.master_dtype).removeprefix("torch."),
        "parameters": sum(map(math.prod, learner.shapes.values())),
        "plugins": {
            role: f"{type(plugin).__module__}.{type(plugin).__qualname__}"
            for role, plugin in strategy.plugins().items()
        },
        "versions": {
            "launcher": __version__,
            "python": platform.python_version(),
            **{name: version for name, version in versions.items() if version},
        },
    }
