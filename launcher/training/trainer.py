"""The training loop."""

from collections.abc import Callable
from dataclasses import dataclass

from launcher.data.sources import LocalBatch
from launcher.running import context
from launcher.runs.settings import TrainSettings
from launcher.training.batches import BatchIterator
from launcher.training.checkpointing.checkpointer import Checkpointer
from launcher.training.checkpointing.recipe_state import (
    check_workers_see_data,
    keeping_restored_state,
)
from launcher.training.evaluation.evaluator import Evaluator
from launcher.training.evaluation.monitor import Monitor
from launcher.training.framework import FrameworkRecipe
from launcher.training.metrics.profiling import Profiler
from launcher.training.metrics.reporter import Reporter
from launcher.training.runner import ModelRunner
from launcher.training.split_check import SplitCheck
from launcher.training.state import TrainerState
from launcher.training.step import StepResult, TrainStep
from launcher.training.step_sync import StepSync
from launcher.training.sync import GlobalBatchInfo, StopTraining, next_batch
from launcher.worker.micro_batch_finder import MicroBatchFinder


@dataclass
class Trainer:
    """Takes a run from where it stands to its end: load, agree, step, evaluate, save."""

    settings: TrainSettings
    runner: ModelRunner
    agreeing: StepSync
    split_check: SplitCheck
    step: TrainStep
    evaluation: Evaluator | None
    monitor: Monitor
    checkpointer: Checkpointer
    reporter: Reporter
    profiler: Profiler
    trainer_state: TrainerState
    should_stop: Callable[[], bool]  # also tells the watchdog that this rank is alive
    guest: FrameworkRecipe | None  # the recipe, if it is one
    micro_batch_finder: MicroBatchFinder | None  # under train.micro_batch_size=auto

    def run(self, batches: BatchIterator) -> bool:
        """Train to the end and return True, or until asked to stop. Both end with a save."""
        try:
            if self.guest:
                with keeping_restored_state(self.runner):
                    self.guest.begin(self.trainer_state.step, self.trainer_state.guest)
                batches.reload()
            self._catch_up()
            while (
                self.trainer_state.step < self.trainer_state.last_step
                and not self.monitor.reason_to_end
            ):
                with self.profiler.around_step():
                    self._take_step(batches)
            self._save()
            if self.guest:
                self.reporter.results(self.trainer_state, self.guest.finish())
        except StopTraining as stop:
            self.reporter.has_failed = stop.is_failure
            if self.checkpointer.has_unsaved_steps(self.trainer_state) or not stop.is_failure:
                self._save(after_failure=stop.is_failure)
            if stop.error:
                raise stop.error from stop.error.__cause__
            return False
        if self.reporter.error:
            raise self.reporter.error
        return True

    def _catch_up(self) -> None:
        """A stop may have come between a checkpoint and the evaluation of the same step."""
        if logged := self.reporter.logged_evaluation:
            self.monitor.note(logged)
        elif self.trainer_state.step:
            self._evaluate_if_due()
        if self.checkpointer.is_best(self.trainer_state):
            self._save()

    def _take_step(self, batches: BatchIterator) -> None:
        runner, trainer_state = self.runner, self.trainer_state
        batch, batch_info = self._next_batch(batches)
        if batch_info.compare:
            runner.inspector.compare(batch_info.source_rank)
        if batch_info.save:
            self._save(asynchronous=True)
        if (
            batch.cursor["epoch"] > trainer_state.cursor["epoch"]
        ):  # nothing else shows a stream's end
            self._end_epoch()
            if self.monitor.reason_to_end:
                return
            if self.guest:
                self._begin_guests_epoch(self.guest, batches, batch.cursor["epoch"])
                return

        runner.recipe.step, context.epoch = trainer_state.step + 1, batch.cursor["epoch"]
        if self.guest:
            self.guest.before_step()
        self.agreeing.ask_early(trainer_state.step + 1, batch.cursor)
        if (outcomes := self._try_step(batch, batch_info)) is None:
            batches.reload()
            return
        trainer_state.advance(batch, outcomes.skipped)
        self.reporter.step(trainer_state, outcomes, batch.size, batch_info.weight)
        if self.guest:
            self.guest.after_step()
        is_in_vain = trainer_state.step == trainer_state.last_step and not trainer_state.updates
        if runner.inspector.runs_full_checks and not self.guest:
            check_workers_see_data(runner)
        self.step.check_learning(outcomes, batch_info, in_vain=trainer_state.step * is_in_vain)
        if not outcomes.skipped:
            self.checkpointer.prove_once(trainer_state)

        self._evaluate_if_due()
        if self.checkpointer.is_due(trainer_state):
            self._save(asynchronous=trainer_state.step < trainer_state.last_step)
        if self.micro_batch_finder and self.micro_batch_finder.note_fit():
            batches.reload()

    def _next_batch(self, batches: BatchIterator) -> tuple[LocalBatch, GlobalBatchInfo]:
        """A rank may hang or fail while it loads, and the finished steps are then still saved."""
        self.step.emergency.arm(self.trainer_state.step + 1, None)
        with self.reporter.waiting():
            batch, error = next_batch(batches)
        batch = batch._replace(micro_batches=[m for m in batch.micro_batches if m.weight])
        self.split_check.offer(batch.samples)
        try:
            batch_info = self.agreeing(batch, error)
        except StopTraining:
            self.step.emergency.disarm()
            raise
        self.step.emergency.disarm()
        return batch, batch_info

    def _try_step(self, batch: LocalBatch, batch_info: GlobalBatchInfo) -> StepResult | None:
        """None if the step has run out of memory, and is to be run again in smaller pieces."""
        try:
            return self.step(batch.micro_batches, batch_info)
        except Exception as error:
            # A guest has been told of the step already.
            if self.guest or not (
                self.micro_batch_finder
                and self.micro_batch_finder.can_help(error)
                and self.step.undo()
            ):
                raise
        self.micro_batch_finder.lower()
        return None

    def _end_epoch(self) -> None:
        trainer_state = self.trainer_state
        self.runner.recipe.step, context.epoch = trainer_state.step, trainer_state.cursor["epoch"]
        if self.evaluation and self.settings.eval_every == "epoch":
            self.monitor.note(trainer_state.evaluation or self._evaluate(), ends_epoch=True)
            if self.checkpointer.is_due(trainer_state):
                self._save(asynchronous=True)

    def _begin_guests_epoch(
        self, guest: FrameworkRecipe, batches: BatchIterator, epoch: int
    ) -> None:
        """Its hooks may change the data set, so the epoch's first batch is loaded again."""
        self.reporter.results(self.trainer_state, guest.next_epoch(self.trainer_state.evaluation))
        self.trainer_state.cursor = {"epoch": epoch, "offset": 0}
        batches.reload()

    def _evaluate_if_due(self) -> None:
        is_last = self.trainer_state.step == self.trainer_state.last_step
        if self.evaluation and (is_last or self.settings.evaluates_at(self.trainer_state.step)):
            if is_last:
                self._save()  # first, so that not even a crash in the evaluation costs the training
            self.monitor.note(self._evaluate(is_saved=is_last))

    def _evaluate(self, is_saved: bool = False) -> dict[str, float]:
        assert self.evaluation
        self.runner.recipe.step = self.trainer_state.step
        with self.reporter.off_the_clock():
            metrics = self.evaluation(self.should_stop, is_saved=is_saved)
        self.reporter.results(self.trainer_state, metrics)
        return metrics

    def _save(self, *, after_failure: bool = False, asynchronous: bool = False) -> None:
        with self.reporter.off_the_clock():
            self.reporter.sync()  # a checkpoint must never be ahead of the metrics
            self.checkpointer.save(
                self.trainer_state, after_failure=after_failure, asynchronous=asynchronous
            )
