"""One rank's job from start to end: build the parts, restore a checkpoint, fit, export."""

from collections.abc import Callable, Container, Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext
from functools import partial

from launcher.checkpoints.store import Store
from launcher.data.files import named_files, recording_reads
from launcher.data.sources import Source
from launcher.distributed.rank_zero import RankZeroGroup
from launcher.distributed.status import Activity, node_name
from launcher.distributed.world import World
from launcher.framework import FrameworkRecipe, ModuleSchedule
from launcher.hardware.heap import release_freed_memory
from launcher.loggers.lifecycle import RunLoggers
from launcher.optim.ema import MovingAverage
from launcher.optim.lr_scheduler import LRScheduler
from launcher.optim.schedule_free import start_training_weights
from launcher.recipe import defines
from launcher.records.interpolation import with_real_length
from launcher.records.metrics import Row
from launcher.records.plan import Plan
from launcher.records.record import Record, State
from launcher.records.stored import save_config
from launcher.running import bindings, context, set_position
from launcher.strategies import Strategy
from launcher.training.accumulation import PassPlanner
from launcher.training.batches import BatchIterator
from launcher.training.callbacks import CallbackList
from launcher.training.checkpointing.callback_state import CallbackState
from launcher.training.checkpointing.checkpointer import Checkpointer
from launcher.training.checkpointing.data_check import DataCheck
from launcher.training.checkpointing.emergency import EmergencyCheckpoint
from launcher.training.checkpointing.interval import SaveInterval
from launcher.training.checkpointing.live_state import LiveState
from launcher.training.checks import StepChecks
from launcher.training.clock import StepClock
from launcher.training.evaluation.evaluator import Evaluator
from launcher.training.evaluation.monitor import (
    Monitor,
    plateau_of,
    refuse_without_evaluation,
    settings_using_monitor,
)
from launcher.training.evaluation.pruner import Pruner
from launcher.training.full_weights import AfterStepHooks
from launcher.training.metrics.media import MediaLog
from launcher.training.metrics.norms import BlockNorms
from launcher.training.metrics.profiling import Profiler
from launcher.training.metrics.reducer import MetricReducer
from launcher.training.metrics.reporter import Reporter
from launcher.training.metrics.stragglers import StragglerDetector
from launcher.training.recovery import Recovery
from launcher.training.rollouts import Rollouts
from launcher.training.split_check import SplitCheck
from launcher.training.step import TrainStep
from launcher.training.step_sync import StepSync
from launcher.training.sync import ControlFlags, StopTraining
from launcher.training.trainer import Trainer
from launcher.worker.callbacks import configured_callbacks, framework_callbacks
from launcher.worker.export import call_recipe_export, export_weights
from launcher.worker.micro_batch_finder import MicroBatchFinder
from launcher.worker.preparation import prepare_runner
from launcher.worker.recipes import adopt_generators, begin_recipe, check_same_data, open_sources
from launcher.worker.recording import record_end, record_start
from launcher.worker.restoring import Restorer
from launcher.worker.testing import score_test_set
from launcher.worker.watchdog import Watchdog


class Session:
    """Builds one rank's recipe, data and model from a `Plan`, and wires up the `Trainer`.

    Once constructed, it has its checkpoint restored. `stop_asked` says whether this process has had
    a signal to stop.
    """

    def __init__(
        self,
        plan: Plan,
        strategy: Strategy,
        world: World,
        watchdog: Watchdog,
        stop_asked: Callable[[], bool],
    ) -> None:
        self.plan, self.strategy, self.world = plan, strategy, strategy.arrange(world)
        self.watchdog, self.stop_asked = watchdog, stop_asked
        self.tested: Row = {}  # the exported weights' metrics on a test set
        self._build_recipe()
        self._build_data_and_model()
        self._restore()

    def _build_recipe(self) -> None:
        plan, world, watchdog = self.plan, self.world, self.watchdog
        self.media, self.loggers = MediaLog(plan.run.path), RunLoggers(plan)
        self.recipe = begin_recipe(plan, self.media if world.rank == 0 else lambda *_: None)
        runs_alone = any(defines(self.recipe, name) for name in ("prepare", "score", "export"))
        self.rank_zero_group = RankZeroGroup(world, runs_alone)
        with watchdog.paused():
            if world.rank == 0:
                with self.rank_zero_group(), watchdog.interruptible(self.stop_asked):
                    self.recipe.prepare()
            world.barrier()
            if isinstance(self.recipe, FrameworkRecipe) and plan.nodes > 1:
                if world.rank and world.rank % plan.devices == 0:
                    self.recipe.prepare_other_node()
                world.barrier()

    def _build_data_and_model(self) -> None:
        """The data comes first, since the model may depend on it, as on a vocabulary's size."""
        plan, world, recipe = self.plan, self.world, self.recipe
        with recording_reads() as files:
            self.source, self.held_out = open_sources(plan, recipe, world.data)
        if isinstance(recipe, FrameworkRecipe):
            self.plan = recipe.plan = plan = plan.with_values(recipe.late_settings())
        if not (self.held_out or plan.entry):
            refuse_without_evaluation(plan)
        # A DataLoader has a batch size of its own, by which an engine must size its buffers.
        sized = plan.with_values({"train.batch_size": self.source.split.batch_size})
        self.runner, self.phases = prepare_runner(sized, recipe, self.strategy, world)
        sources = [self.source, *self.held_out.values()]
        generators = adopt_generators(recipe, self.runner.model, sources)
        files |= named_files("recipe", plan.config["recipe"])
        self.data_check = DataCheck(
            world, self.held_out, files, generators, self.runner.frozen.digests
        )
        self.data_check.agree_on_generators({})
        for source in sources:
            for part in source.parts():
                check_same_data(part, "train_data" if source.is_training else "eval_data", world)
        release_freed_memory()  # that of the model as the recipe built it
        self.watchdog.heartbeat()
        self.ema = None
        if plan.train.ema is not None:
            shapes = self.runner.layout.trainable_shapes()
            self.ema = MovingAverage(self.strategy, shapes, self.runner.buffers, plan.train)
        self.evaluator = self._build_evaluator(self.held_out) if self.held_out else None

    def _build_evaluator(self, sets: dict[str, Source]) -> Evaluator:
        recipe, trial = self.recipe, self.plan.trial
        kind = recipe.evaluator_class() if isinstance(recipe, FrameworkRecipe) else Evaluator
        evaluator: Evaluator = kind(
            runner=self.runner,
            phases=self.phases,
            ema=self.ema,
            sets=sets,
            rank_zero_group=self.rank_zero_group,
            should_stop=self._should_stop,
            most_batches=trial.eval_batches if trial else None,
        )
        return evaluator

    def _restore(self) -> None:
        plan, runner = self.plan, self.runner
        callbacks = framework_callbacks(runner, self.phases)
        if not plan.entry:  # a job that only evaluates runs none of the user's
            callbacks |= configured_callbacks(runner)
        self.callbacks = CallbackState(callbacks, self.world.device)
        self.live = LiveState(plan, runner, self.phases, self.ema, self.callbacks, self.source.size)
        self.store = Store(plan.run.checkpoints, self.world, plan.settings, self.watchdog.heartbeat)
        self.restorer = Restorer(
            plan, runner, self.live, self.ema, self.store, self.data_check, self.watchdog
        )
        self.state, self.source = self.restorer.restore(self.source)
        self.micro_batch_finder: MicroBatchFinder | None = None
        if plan.train.finds_micro_batch:
            sources = [self.source, *self.held_out.values()]
            self.micro_batch_finder = MicroBatchFinder(plan, self.world, sources, self.state)

    def run(self) -> State:
        """Fit, then export if the fit has completed. Returns the state in which the run ends."""
        with self.loggers:
            ending = self.fit()
            self.watchdog.status.activity = Activity.EXPORTING
            peak = max(self.world.gather(self.strategy.hardware.peak_memory()))
            self.strategy.teardown()
            with self.watchdog.paused():
                if self.world.rank == 0:
                    record_end(self.plan, peak)
                    if ending == "completed" and not self.plan.trial:
                        self._export()
                    self.loggers.finish(ending)
                self.world.barrier()
        self.rank_zero_group.close()
        return ending

    def fit(self) -> State:
        """Train to the last step, or until the run is pruned or asked to stop."""
        state, finder = self.state, self.micro_batch_finder
        self.restorer.set_length(state, self.source)
        context.total_steps, context.epoch = state.last_step, state.epoch
        with ExitStack() as stack:
            trainer = self._build_trainer(stack)
            recovery, status = trainer.train_step.recovery, self.watchdog.status
            emergency = EmergencyCheckpoint(
                self.runner, recovery, trainer.checkpointer, self.live, status
            )
            self.watchdog.before_exit = partial(emergency.save, is_fault=True)
            stack.callback(setattr, self.watchdog, "before_exit", None)
            with finder.restarting() if finder else nullcontext(), emergency.guarding():
                finished = trainer.fit()
            finished = finished and self._test(trainer)
            if finished and trainer.reporter.error:
                raise trainer.reporter.error
        if trainer.reporter.has_failed:  # the supervisor is about to end this rank
            self.loggers.finish("failed")
        is_pruned = trainer.pruner is not None and trainer.pruner.reason is not None
        if (is_pruned or (finished and state.step < state.last_step)) and self.world.rank == 0:
            reason = (trainer.pruner and trainer.pruner.reason) or trainer.monitor.stop_reason
            self.plan.run.update(reason=reason or f"ended early: {state.stop_reason}")
        return "completed" if finished else "pruned" if is_pruned else "stopped"

    def _test(self, trainer: Trainer) -> bool:
        """Returns False if the run is asked to stop meanwhile. A resume then tests again."""
        try:
            with trainer.clock.during(Activity.EVALUATING):
                self.tested = score_test_set(
                    self.plan, self.runner, self.store, self._build_evaluator
                )
        except StopTraining as stop:
            trainer.reporter.has_failed = stop.is_failure
            stop.raise_own_error()
            return False
        trainer.reporter.log_results(self.tested)
        return True

    def _build_trainer(self, stack: ExitStack) -> Trainer:
        """What has to be closed afterwards is entered on `stack`."""
        plan, runner, state = self.plan, self.runner, self.state
        pin_memory, finder = runner.hardware.pins_memory, self.micro_batch_finder
        split_check = SplitCheck(runner, self.source)
        nodes = self.world.gather(node_name())
        reducer = self._build_reducer(nodes, lambda: batches.seconds_waited)
        train_step = self._build_train_step(split_check, reducer)
        # `verify` asks whether evaluating changes anything, and a plateau is meant to.
        plateau = None if plan.trial else plateau_of(plan.settings)
        monitor = Monitor(
            plan.train, plateau, train_step.schedulers, state, bool(settings_using_monitor(plan))
        )
        start_training_weights(self.phases)
        runner.buffers.presume_constants(self.world.data)
        if self.evaluator:  # so that a fault in a module's eval() shows now, and not at the end
            runner.inspector.try_modes()
        batches = BatchIterator(plan, self.source, state, pin_memory, split_check.offer)
        stack.callback(batches.close)
        if self.world.rank == 0:
            save_config(plan)  # only now, so that a resume that is refused changes nothing
            record_start(plan, runner, state, nodes[:: plan.devices], self.restorer.origin_digest)
        of_data = (lambda: batches.seconds_waited, self.source.metrics)
        reporter = Reporter(plan, runner, state, self.media, self.loggers, reducer, *of_data)
        stack.enter_context(reporter)
        profiler = stack.enter_context(closing(Profiler(plan, self.world, state, reporter)))
        record = self.world.broadcast(plan.run.load() if self.world.rank == 0 else Record())
        patient_steps = self._patient_steps(record)
        clock = StepClock(state, self.watchdog.status, patient_steps)
        # A save averages ranks that drift apart, so its timing would change their training.
        has_interim = not (plan.trial or self.strategy.capabilities.lets_ranks_drift)
        interval = SaveInterval(plan, record, has_interim, self.store.age_of_regular())
        checkpointer = Checkpointer(
            plan, self.store, self.live, state, reporter, clock, interval, pin_memory
        )

        def read_flags() -> ControlFlags:
            return ControlFlags(
                stop=self._should_stop(),
                error=reporter.error or checkpointer.error,
                save_is_overdue=checkpointer.is_overdue(),
                has_requests=bool(bindings.requests),
            )

        def undo_step() -> bool:
            if is_undone := train_step.recovery.undo_step():
                self.callbacks.roll_back()
            return is_undone

        @contextmanager
        def searching_step() -> Iterator[None]:
            assert finder
            with profiler.around_step(), finder.around_step(batches, undo_step):
                yield

        return Trainer(
            settings=plan.train,
            state=state,
            batches=batches,
            sync=StepSync(
                runner, batches, train_step.recovery, read_flags, self._is_followed_directly
            ),
            rollouts=runner.rollout and Rollouts(runner, runner.rollout),
            train_step=train_step,
            callbacks=CallbackList(self.callbacks, train_step, state, reporter, patient_steps),
            evaluator=self.evaluator,
            monitor=monitor,
            pruner=Pruner(plan, self.world, state) if plan.pruning else None,
            checkpointer=checkpointer,
            reporter=reporter,
            clock=clock,
            around_step=searching_step if finder else profiler.around_step,
        )

    def _build_reducer(
        self, nodes: list[str], seconds_waited: Callable[[], float]
    ) -> MetricReducer:
        stragglers = None
        if self.world.data.size > 1:
            stragglers = StragglerDetector(self.runner, self.state.step, nodes, seconds_waited)
        return MetricReducer(self.runner, stragglers, is_early=self.live.is_replicated)

    def _patient_steps(self, record: Record) -> Container[int]:
        """A step that was suspected of hanging may just be slow. Without restarts, any may be."""
        if not self.plan.max_restarts:
            return range(self.state.last_step + 1)
        # While one rank is slow after a step, the others wait in the next.
        hung = (each["step"] for each in record.incidents if each["kind"] == "hang")
        return {step + later for step in hung for later in (0, 1)}

    def _build_train_step(self, split_check: SplitCheck, reducer: MetricReducer) -> TrainStep:
        runner, state = self.runner, self.state
        target = with_real_length(self.plan, state.last_step).settings.scheduler
        schedulers = [
            LRScheduler(target, each.optimizer, state.updates, state.last_step, each.lr_scales)
            for phase in self.phases
            for each in phase.steppers
            if target.locate() is not ModuleSchedule
        ]
        return TrainStep(
            runner=runner,
            phases=self.phases,
            schedulers=schedulers,
            ema=self.ema,
            recipe_after_step=AfterStepHooks(runner),
            reduce_metrics=reducer.before_optimizer,
            planner=PassPlanner(runner, split_check),
            recovery=Recovery(runner),
            checks=StepChecks(runner, self.phases),
            norms=BlockNorms(runner) if self.plan.train.log_norms else None,
        )

    def _should_stop(self) -> bool:
        """Asked before each batch, so it also tells the watchdog that this rank is alive."""
        self.watchdog.heartbeat()
        trial = self.plan.trial
        return self.stop_asked() or bool(trial and self.state.step == trial.stop_at)

    def _is_followed_directly(self, step: int) -> bool:
        """Whether the next step follows at once, and both need every rank's gradient."""
        trial, settings = self.plan.trial, self.runner.settings
        is_last = step in (self.state.last_step, trial and trial.stop_at)
        if is_last or self.callbacks.callbacks or all(phase.every > 1 for phase in self.phases):
            return False
        return not (settings.train.evaluates_at(step) or settings.checkpoint.saves_at(step))

    def _export(self) -> None:
        reader = export_weights(self.plan, self.store, self.tested)
        if defines(self.recipe, "export"):
            set_position(reader.manifest["step"], context.epoch)
            with (
                self.watchdog.with_timeout(self.plan.train.timeout or 0),
                self.watchdog.interruptible(self.stop_asked),
                self.rank_zero_group(),
            ):
                call_recipe_export(self.plan, self.recipe, self.runner.model, reader)
            self.plan.run.update(notices=list(self.plan.notices))
