"""One rank's work from start to end: build the parts, restore, fit, export."""

import itertools
import math
import platform
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from launcher.base.errors import Failure, Refusal
from launcher.base.libraries import installed_version
from launcher.base.notices import notice
from launcher.base.shipped import VERSION
from launcher.checkpoints import manifest
from launcher.checkpoints.reader import read_plain_file
from launcher.checkpoints.store import Store
from launcher.data.loader import load
from launcher.data.sources import LocalBatch
from launcher.distributed.solo import Solo
from launcher.distributed.world import World
from launcher.hardware.heap import release_freed_memory
from launcher.model.buffers import Snapshot
from launcher.recipe import defines
from launcher.runs.interpolation import with_real_length
from launcher.runs.plan import Plan
from launcher.runs.record import State, now
from launcher.runs.stored import save_config
from launcher.strategies import Strategy
from launcher.training.averaging import start_training_weights
from launcher.training.control import Halt
from launcher.training.evaluation import Evaluation
from launcher.training.export import export_model, write_weights
from launcher.training.loop import Loop
from launcher.training.preparation import prepare_learner
from launcher.training.progress import Progress
from launcher.training.recipes import build_recipe, check_same_data, open_sources
from launcher.training.reporter import Reporter
from launcher.training.rescue import Rescue
from launcher.training.saver import Saver
from launcher.training.scheduling import follows_length, start_schedule
from launcher.training.state import LiveState
from launcher.training.update import Update
from launcher.training.watchdog import Watchdog

_LIBRARIES = ("torch", "hydra-core", "safetensors", "submitit", "deepspeed", "colossalai")


class Session:
    """One rank's job, built once and restored: ready to fit, evaluate or export."""

    def __init__(self, plan: Plan, strategy: Strategy, world: World, watchdog: Watchdog) -> None:
        self.plan = plan
        self.strategy = strategy
        self.world = world = strategy.arrange(world)
        self.watchdog = watchdog

        self.recipe = build_recipe(plan.settings)
        is_needed = any(defines(self.recipe, name) for name in ("prepare", "score", "export"))
        self.solo = Solo(world, is_needed)
        with watchdog.paused():
            if world.rank == 0:
                with self.solo():
                    self.recipe.prepare()
            world.barrier()
        self.source, held_out = open_sources(plan, self.recipe, world.data)
        for method, source in (("train_data", self.source), ("eval_data", held_out)):
            if source:
                check_same_data(source, method, world)
        self.learner, self.phase = prepare_learner(plan, self.recipe, strategy, world)
        release_freed_memory()  # that of the model as the recipe built it
        watchdog.beat()
        self.evaluation = (
            Evaluation(
                self.learner,
                self.phase,
                held_out,
                self.solo,
                plan.trial.eval_batches if plan.trial else None,
            )
            if held_out
            else None
        )
        self.state = LiveState(plan, self.learner, self.phase, self.source.size)
        self.store = Store(plan.run.checkpoints, world, plan.checkpoint, watchdog.beat)
        self.progress = self._restore()

    def run(self, stop_asked: Callable[[], bool]) -> State:
        """Fit, then export if the fit has finished. Returns the state in which the run ends."""
        finished = self.fit(stop_asked)
        peak = max(self.world.gather(self.strategy.hardware.peak_memory()))
        self.strategy.teardown()
        with self.watchdog.paused():
            if self.world.rank == 0:
                self.plan.run.update(peak_memory=peak)
                if finished and not self.plan.trial:
                    self.export()
            self.world.barrier()
        self.solo.close()
        return "completed" if finished else "stopped"

    def fit(self, stop_asked: Callable[[], bool]) -> bool:
        """Train to the last step and return True, or until a stop is asked for."""
        plan, progress = self.plan, self.progress
        self._settle_length()
        scheduler = with_real_length(plan, progress.last_step).settings.scheduler
        schedules = [
            start_schedule(
                scheduler, optimizer, progress.updates, progress.last_step, self.phase.lr_scales
            )
            for optimizer in self.phase.optimizers
        ]
        start_training_weights(self.phase)
        self.learner.buffers.presume_constants(self.world.data)
        if self.evaluation:  # so that a fault in a module's eval() shows now, and not at the end
            self.learner.inspector.try_modes()

        def should_stop() -> bool:
            self.watchdog.beat()
            return stop_asked() or bool(plan.trial and progress.step == plan.trial.stop_at)

        with self._batches() as batches:
            if self.world.rank == 0:
                save_config(plan)  # only now, so that a resume that is refused changes nothing
                self._record_start()
            with closing(Reporter(plan, self.learner, progress)) as reporter:
                saver = Saver(plan, self.store, self.state, progress)
                rescue = self._rescue(saver, reporter)
                update = Update(self.learner, self.phase, schedules, plan.train, rescue)
                parts = (update, self.evaluation, saver, reporter, progress, should_stop)
                with rescue.standing_by():
                    return Loop(plan.train, self.learner, *parts).run(batches)

    @contextmanager
    def _batches(self) -> Iterator[Iterator[LocalBatch]]:
        """The training batches. A resume loads its first at once, which shows changed data."""
        plan, progress = self.plan, self.progress
        batches = load(
            self.source,
            progress.cursor,
            epochs=None,
            first_step=progress.step + 1,
            workers=plan.train.workers,
            pin=self.learner.hardware.pins_memory,
        )
        with closing(batches):
            is_resumed = 0 < progress.step < progress.last_step
            yield itertools.chain([next(batches)] if is_resumed else [], batches)

    def _rescue(self, saver: Saver, reporter: Reporter) -> Rescue:
        def save(world: World, buffers: Snapshot) -> None:
            reporter.sync()  # a checkpoint must never be ahead of the metrics
            saver.save_aside(self.progress, world, buffers)

        return Rescue(self.learner, save, lambda: saver.has_unsaved_steps(self.progress))

    def evaluate(self) -> dict[str, float]:
        """The metrics of the weights as they stand. Nothing is trained, logged or saved."""
        if self.evaluation is None:
            raise Refusal("the recipe has no eval_data().")
        self.recipe.step = self.progress.step

        def never_stop() -> bool:
            self.watchdog.beat()
            return False

        try:
            return self.evaluation(never_stop, is_saved=True)
        except Halt as halt:
            raise halt.error or Failure("the evaluation has failed on another rank.") from None

    def export(self) -> None:
        """Write the run's results from its latest checkpoint. One rank does this alone."""
        folder = self.plan.run.path
        write_weights(self.store.latest(), folder)
        if defines(self.recipe, "export"):
            self.recipe.step = self.progress.step
            with self.solo():
                export_model(self.plan, self.recipe, self.learner.model, self.store.latest())

    def _restore(self) -> Progress:
        """The run's own checkpoints come first, so that a requeued job does not start over."""
        other, init_from = self.plan.checkpoint.load, self.plan.checkpoint.init_from
        progress, reader = Progress(self.source.start), self.store.open_own()
        if self.world.rank == 0 and reader is None:
            self.plan.run.check_not_lost(self.plan.run.load())
        if reader is None and other:
            reader = self.store.open_newest(manifest.candidates("checkpoint.load", other))
        if reader:
            progress = self.state.restore(reader)
            if self.plan.checkpoint.check_data:
                self.source.expect(progress.witness)
        elif init_from and Path(init_from).is_file():
            self.state.restore_weights(read_plain_file(Path(init_from), self.watchdog.beat))
        elif init_from:
            choices = manifest.candidates("checkpoint.init_from", init_from)
            self.state.restore_weights(self.store.open_newest(choices))
        self.store.continue_from(progress.step)
        return progress

    def _settle_length(self) -> None:
        plan, progress, planned = self.plan, self.progress, self.progress.last_step
        last_step = plan.train.steps or 0
        if plan.train.epochs is not None:
            with self.watchdog.paused():  # a stream may have to be counted
                left = self.source.steps_left(progress.cursor, plan.train.epochs)
            last_step = progress.step + left
        progress.last_step = last_step = self.world.broadcast(last_step)
        if last_step < progress.step:
            key = "train.steps" if plan.train.epochs is None else "train.epochs"
            raise Refusal(
                f"the checkpoint is at step {progress.step}, past the run's end at step "
                f"{last_step}.\nRaise {key}, or start again from its weights with "
                "checkpoint.init_from."
            )
        if planned in (0, last_step):
            return
        if plan.deferred or follows_length(plan.settings.scheduler):
            notice(f"the schedule now spans {last_step} steps, where it spanned {planned}.")
        else:
            notice(
                f"the run now has {last_step} steps, where it had {planned}, and the scheduler's "
                "arguments are the same. Write ${total_steps:} for one that means the run's length."
            )

    def _record_start(self) -> None:
        libraries = {name: installed_version(name) for name in _LIBRARIES}
        with self.plan.run.editing() as record:
            vars(record).update(self.plan.headline())
            record.overrides, record.pending_overrides = self.plan.overrides, None
            record.started = now()
            record.first_step, record.last_step = self.progress.step, self.progress.last_step
            record.master_dtype = str(self.strategy.master_dtype).removeprefix("torch.")
            record.parameters = sum(map(math.prod, self.learner.layout.shapes.values()))
            record.plugins = {
                role: f"{type(plugin).__module__}.{type(plugin).__qualname__}"
                for role, plugin in self.strategy.plugins().items()
            }
            record.versions = {
                "launcher": VERSION,
                "python": platform.python_version(),
                **{name: version for name, version in libraries.items() if version},
            }
