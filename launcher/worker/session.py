"""One rank's work from start to end: build the parts, restore, fit, export."""

from collections.abc import Callable, Generator
from contextlib import ExitStack, closing, nullcontext
from pathlib import Path

from torch import Tensor

from launcher.base.errors import Refusal
from launcher.base.notices import notice
from launcher.checkpoints import manifest
from launcher.checkpoints.copying import inherit_best
from launcher.checkpoints.frozen import rebuild_frozen
from launcher.checkpoints.reader import Reader, read_plain_file
from launcher.checkpoints.store import Store
from launcher.data.files import named_files, noting_reads
from launcher.data.loader import load
from launcher.data.sources import Cursor, LocalBatch
from launcher.distributed.rank_zero import RankZeroGroup
from launcher.distributed.world import World
from launcher.hardware.heap import release_freed_memory
from launcher.lightning.evaluator import LightningEvaluator, host_for
from launcher.model.buffers import BufferSnapshot
from launcher.optim.ema import MovingAverage
from launcher.optim.lr_scheduler import LRScheduler, follows_length
from launcher.optim.schedule_free import start_training_weights
from launcher.recipe import defines
from launcher.running import context
from launcher.runs.interpolation import with_real_length
from launcher.runs.plan import Plan
from launcher.runs.record import State
from launcher.runs.stored import save_config
from launcher.strategies import Strategy
from launcher.strategies.full_tensors import by_name, gather_full_tensor
from launcher.training.batches import BatchIterator
from launcher.training.checkpointing import recipe_state
from launcher.training.checkpointing.checkpointer import Checkpointer
from launcher.training.checkpointing.data_check import DataCheck
from launcher.training.checkpointing.emergency import EmergencyCheckpoint
from launcher.training.checkpointing.export import export_model, write_weights
from launcher.training.checkpointing.live_state import LiveState
from launcher.training.checkpointing.loading import load_weights
from launcher.training.evaluation.evaluator import Evaluator
from launcher.training.evaluation.monitor import (
    Monitor,
    followers,
    plateau_of,
    refuse_without_evaluation,
)
from launcher.training.framework import FrameworkRecipe, ModuleSchedule
from launcher.training.metrics.media import MediaLog
from launcher.training.metrics.profiling import Profiler
from launcher.training.metrics.reporter import Reporter
from launcher.training.split_check import SplitCheck
from launcher.training.state import TrainerState
from launcher.training.step import TrainStep
from launcher.training.step_sync import ControlFlags, StepSync
from launcher.training.trainer import Trainer
from launcher.training.update import Update
from launcher.worker.micro_batch_finder import MicroBatchFinder
from launcher.worker.preparation import prepare_runner
from launcher.worker.recipes import adopt_generators, begin_recipe, check_same_data, open_sources
from launcher.worker.recording import record_start
from launcher.worker.watchdog import Watchdog


class Session:
    """One rank's job, built once and restored: ready to fit and to export."""

    def __init__(
        self,
        plan: Plan,
        strategy: Strategy,
        world: World,
        watchdog: Watchdog,
        stop_asked: Callable[[], bool],
    ) -> None:
        self.plan = plan
        self.strategy = strategy
        self.world = world = strategy.arrange(world)
        self.watchdog, self.stop_asked = watchdog, stop_asked

        self.media = MediaLog(plan.run.path)
        self.recipe = begin_recipe(plan, self.media if world.rank == 0 else lambda *_: None)
        is_needed = any(defines(self.recipe, name) for name in ("prepare", "score", "export"))
        self.rank_zero_group = RankZeroGroup(world, is_needed)
        self._prepare_recipe()
        with noting_reads() as files:
            self.source, held_out = open_sources(plan, self.recipe, world.data)
        if not held_out:
            refuse_without_evaluation(plan)
        # A DataLoader has a batch size of its own, by which an engine must size its buffers.
        sized = plan.with_values({"train.batch_size": self.source.split.batch_size})
        self.runner, self.phases = prepare_runner(sized, self.recipe, strategy, world)
        sources = [self.source, *held_out.values()]
        generators = adopt_generators(self.recipe, self.runner.model, sources)
        files |= named_files("recipe", plan.config["recipe"])
        self.data_check = DataCheck(world, held_out, files, generators)
        self.data_check.agree_on_generators({})
        check_same_data(self.source, "train_data", world)
        for source in held_out.values():
            check_same_data(source, "eval_data", world)
        release_freed_memory()  # that of the model as the recipe built it
        watchdog.heartbeat()
        decay, most_batches = plan.train.ema, plan.trial.eval_batches if plan.trial else None
        self.average = None if decay is None else MovingAverage(self.runner, decay)
        parts = (self.runner, self.phases, self.average)
        self.guest = self.recipe if isinstance(self.recipe, FrameworkRecipe) else None
        kind = LightningEvaluator if self.guest else Evaluator
        self.evaluation = (
            kind(*parts, held_out, self.rank_zero_group, most_batches) if held_out else None
        )
        self.state = LiveState(plan, *parts, self.source.size)
        self.store = Store(plan.run.checkpoints, world, plan.settings, watchdog.heartbeat)
        self.store.rebuild = self._rebuild_frozen
        self.origin: Reader | None = None  # what `checkpoint.init_from` has given the weights
        self.trainer_state = self._restore()
        sources[0] = self.source
        self.micro_batch_finder = (
            MicroBatchFinder(plan, world, sources, self.trainer_state)
            if plan.train.finds_micro_batch
            else None
        )
        if self.guest:
            self.guest.attach(host_for(self.runner, self.phases))

    def _prepare_recipe(self) -> None:
        world, watchdog = self.world, self.watchdog
        with watchdog.paused():
            if world.rank == 0:
                with self.rank_zero_group(), watchdog.interruptible(self.stop_asked):
                    self.recipe.prepare()
            world.barrier()
            if isinstance(self.recipe, FrameworkRecipe) and self.plan.nodes > 1:
                if world.rank and world.rank % self.plan.devices == 0:
                    self.recipe.prepare_other_node()
                world.barrier()

    def run(self) -> State:
        """Fit, then export if the fit has finished. Returns the state in which the run ends."""
        finished = self.fit()
        peak = max(self.world.gather(self.strategy.hardware.peak_memory()))
        self.strategy.teardown()
        with self.watchdog.paused():
            if self.world.rank == 0:
                self.plan.run.update(peak_memory=peak)
                if finished and not self.plan.trial:
                    self.export()
            self.world.barrier()
        self.rank_zero_group.close()
        return "completed" if finished else "stopped"

    def fit(self) -> bool:
        """Train to the last step and return True, or until a stop is asked for."""
        plan, trainer_state, runner = self.plan, self.trainer_state, self.runner
        self._settle_length()
        context.epoch = trainer_state.cursor["epoch"]
        scheduler = with_real_length(plan, trainer_state.last_step).settings.scheduler
        rates = [
            LRScheduler(
                scheduler,
                each.optimizer,
                trainer_state.updates,
                trainer_state.last_step,
                each.lr_scales,
            )
            for phase in self.phases
            for each in phase.steppers
            if scheduler.locate() is not ModuleSchedule
        ]
        # `verify` asks whether evaluating changes anything, and a plateau is meant to.
        plateau = None if plan.trial else plateau_of(plan.settings)
        monitor = Monitor(plan.train, plateau, rates, trainer_state, bool(followers(plan)))
        start_training_weights(self.phases)
        self.runner.buffers.presume_constants(self.world.data)
        if self.evaluation:  # so that a fault in a module's eval() shows now, and not at the end
            self.runner.inspector.try_modes()

        def should_stop() -> bool:
            self.watchdog.heartbeat()
            return self.stop_asked() or bool(
                plan.trial and trainer_state.step == plan.trial.stop_at
            )

        with ExitStack() as stack:
            split_check = SplitCheck(runner, self.source)
            batches = stack.enter_context(closing(BatchIterator(self._load, trainer_state)))
            if self.world.rank == 0:
                save_config(plan)  # only now, so that a resume that is refused changes nothing
                record_start(plan, runner, trainer_state)
            reporter = stack.enter_context(Reporter(plan, runner, trainer_state, self.media))
            profiler = stack.enter_context(
                closing(Profiler(plan, self.world, trainer_state, reporter))
            )
            checkpointer = Checkpointer(
                plan, self.store, self.state, trainer_state, runner.hardware.pins_memory
            )
            emergency = self._emergency(checkpointer, reporter)
            updates = [
                Update(runner, each, plan.train, emergency, split_check) for each in self.phases
            ]
            step = TrainStep(runner, updates, rates, self.average, emergency)
            agreeing = StepSync(
                runner,
                self.source,
                lambda: ControlFlags(
                    should_stop(), reporter.error or checkpointer.error, checkpointer.is_overdue()
                ),
                self._is_plain_step,
            )
            self.watchdog.before_exit = emergency.save_with_peers
            stack.callback(setattr, self.watchdog, "last_resort", None)
            loop = Trainer(
                *(plan.train, runner, agreeing, split_check, step, self.evaluation, monitor),
                *(
                    checkpointer,
                    reporter,
                    profiler,
                    trainer_state,
                    should_stop,
                    self.guest,
                    self.micro_batch_finder,
                ),
            )
            with (
                self.micro_batch_finder.restarting() if self.micro_batch_finder else nullcontext(),
                emergency.guarding(),
            ):
                finished = loop.run(batches)
        if finished and trainer_state.step < trainer_state.last_step and self.world.rank == 0:
            plan.run.update(reason=monitor.reason_to_end)
        return finished

    def _is_plain_step(self, step: int) -> bool:
        """Whether the next step follows it at once, and both need every rank's gradient."""
        plan, settings = self.plan, self.runner.settings
        ends = (self.trainer_state.last_step, plan.trial and plan.trial.stop_at)
        if self.guest or step in ends or all(phase.every > 1 for phase in self.phases):
            return False
        return not (settings.train.evaluates_at(step) or settings.checkpoint.saves_at(step))

    def _load(self, cursor: Cursor, step: int) -> Generator[LocalBatch, None, None]:
        if self.micro_batch_finder and self.source.size is None and self.plan.checkpoint.check_data:
            self.source.expect(
                self.trainer_state.data_fingerprint
            )  # a stream is read again for each new size
        workers, pin = self.plan.train.workers, self.runner.hardware.pins_memory
        return load(self.source, cursor, epochs=None, first_step=step, workers=workers, pin=pin)

    def _emergency(self, checkpointer: Checkpointer, reporter: Reporter) -> EmergencyCheckpoint:
        def save(world: World, buffers: BufferSnapshot) -> None:
            reporter.sync()  # a checkpoint must never be ahead of the metrics
            checkpointer.save_aside(self.trainer_state, world, buffers)

        return EmergencyCheckpoint(
            self.runner, save, lambda: checkpointer.has_unsaved_steps(self.trainer_state)
        )

    def export(self) -> None:
        """Write the run's results from one of its checkpoints. One rank does this alone."""
        plan, costs = self.plan, self.store.costs
        best = manifest.best_of(costs) if plan.checkpoint.export == "best" else None
        if best is None and plan.checkpoint.export == "best":
            notice(
                f"no evaluation gave a finite {plan.train.monitor}, so the last weights are kept."
            )
        reader = self.store.open_step(step := max(costs) if best is None else best)
        write_weights(reader, plan.run.path)
        if reader.keys("ema"):
            write_weights(reader, plan.run.path, stem="ema")
        metrics = manifest.evaluation_in(reader.manifest)
        plan.run.update(exported_step=step, exported_metrics=metrics, notices=list(plan.notices))
        if defines(self.recipe, "export"):
            self.recipe.step = step
            self.watchdog.heartbeat()  # from here on, train.timeout applies
            with self.rank_zero_group(), self.watchdog.interruptible(self.stop_asked):
                export_model(plan, self.recipe, self.runner.model, reader)
            plan.run.update(notices=list(plan.notices))

    def _restore(self) -> TrainerState:
        """The run's own checkpoints come first, so that a requeued job does not start over."""
        settings = self.plan.checkpoint
        trainer_state, reader = TrainerState(self.source.start), self.store.open_own()
        if self.world.rank == 0 and reader is None:
            self.plan.run.check_not_lost(self.plan.run.load())
        if is_loaded := reader is None and bool(settings.load):
            assert settings.load
            reader = self.store.open_newest(manifest.candidates("checkpoint.load", settings.load))
        if reader:
            trainer_state = self.state.restore(reader)
            self.data_check.agree_on_generators(reader.manifest)
            self.source = self.source.resumed_at(trainer_state.cursor)
        elif settings.init_from:
            self.origin = self._open_origin(settings.init_from)
            load_weights(self.runner, self.origin, strict=settings.strict)
        with self.watchdog.paused():  # large files take long to compare
            if reader and settings.check_data:
                self.data_check.compare(self.source, reader.manifest)
            if not self.plan.entry:
                self.data_check.remember(self.source, trainer_state)
            if reader and is_loaded and settings.keep_best and self.world.rank == 0:
                inherit_best(reader.folder, self.store.folder, self.store.cost)
        self.runner.inspector.state.start(self.source.data)
        if reader:
            recipe_state.restore(self.runner, reader)
        if self.average:
            self.average.start(reader)
        self.store.continue_from(trainer_state.step)
        return trainer_state

    def _rebuild_frozen(self, folder: Path, saved: manifest.Manifest, files: list[str]) -> bool:
        """Write damaged files of frozen weights anew, from the weights that the run began with."""
        runner, origin = self.runner, self.plan.checkpoint.init_from
        if origin and folder.parent == self.store.folder and Path(origin).exists():
            load_weights(runner, self._open_origin(origin), strict=self.plan.checkpoint.strict)
        masters, shapes = by_name(self.strategy.shards()), runner.layout.shapes

        def whole(name: str) -> Tensor | None:
            return (
                gather_full_tensor(masters[name], shapes[name], self.strategy)
                if name in shapes
                else None
            )

        is_done = rebuild_frozen(folder, saved, files, whole, writes=self.world.rank == 0)
        return self.world.broadcast(is_done)

    def _open_origin(self, name: str) -> Reader:
        if Path(name).is_file():
            return read_plain_file(Path(name), self.watchdog.heartbeat)
        return self.store.open_newest(manifest.candidates("checkpoint.init_from", name))

    def _settle_length(self) -> None:
        plan, trainer_state, planned = self.plan, self.trainer_state, self.trainer_state.last_step
        last_step = plan.train.steps or 0
        if plan.train.epochs is not None:
            with self.watchdog.paused():  # a stream may have to be counted
                left = self.source.steps_left(trainer_state.cursor, plan.train.epochs)
            last_step = trainer_state.step + left
        context.total_steps = trainer_state.last_step = last_step = self.world.broadcast(last_step)
        if last_step < trainer_state.step:
            key = "train.steps" if plan.train.epochs is None else "train.epochs"
            raise Refusal(
                f"the checkpoint is at step {trainer_state.step}, past the run's end at step "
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
