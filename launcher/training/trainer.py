"""The training loop."""

from collections.abc import Callable
from dataclasses import dataclass

from launcher.data.sources import LocalBatch
from launcher.running import context
from launcher.runs.settings import TrainSettings
from launcher.training.batches import Feed
from launcher.training.checkpointing.checkpointer import Saver
from launcher.training.checkpointing.recipe_state import (
    check_workers_see_data,
    keeping_restored_state,
)
from launcher.training.evaluation.evaluator import Evaluation
from launcher.training.evaluation.monitor import Monitor
from launcher.training.framework import Guest
from launcher.training.metrics.profiling import Profiler
from launcher.training.metrics.reporter import Reporter
from launcher.training.runner import Learner
from launcher.training.split_check import SplitCheck
from launcher.training.state import Progress
from launcher.training.step import Outcomes, Step
from launcher.training.step_sync import Agreeing
from launcher.training.sync import Agreement, Halt, next_batch
from launcher.worker.micro_batch_finder import Sizer


@dataclass
class Loop:
    """Takes a run from where it stands to its end: load, agree, step, evaluate, save."""

    settings: TrainSettings
    learner: Learner
    agreeing: Agreeing
    split_check: SplitCheck
    step: Step
    evaluation: Evaluation | None
    monitor: Monitor
    saver: Saver
    reporter: Reporter
    profiler: Profiler
    progress: Progress
    should_stop: Callable[[], bool]  # also tells the watchdog that this rank is alive
    guest: Guest | None  # the recipe, if it is one
    sizer: Sizer | None  # under train.micro_batch_size=auto

    def run(self, batches: Feed) -> bool:
        """Train to the end and return True, or until asked to stop. Both end with a save."""
        try:
            if self.guest:
                with keeping_restored_state(self.learner):
                    self.guest.begin(self.progress.step, self.progress.guest)
                batches.reload()
            self._catch_up()
            while self.progress.step < self.progress.last_step and not self.monitor.reason_to_end:
                with self.profiler.around_step():
                    self._take_step(batches)
            self._save()
            if self.guest:
                self.reporter.results(self.progress, self.guest.finish())
        except Halt as halt:
            self.reporter.has_failed = halt.is_failure
            if self.saver.has_unsaved_steps(self.progress) or not halt.is_failure:
                self._save(after_failure=halt.is_failure)
            if halt.error:
                raise halt.error from halt.error.__cause__
            return False
        if self.reporter.error:
            raise self.reporter.error
        return True

    def _catch_up(self) -> None:
        """A stop may have come between a checkpoint and the evaluation of the same step."""
        if logged := self.reporter.logged_evaluation:
            self.monitor.note(logged)
        elif self.progress.step:
            self._evaluate_if_due()
        if self.saver.is_best(self.progress):
            self._save()

    def _take_step(self, batches: Feed) -> None:
        learner, progress = self.learner, self.progress
        batch, agreed = self._next_batch(batches)
        if agreed.compare:
            learner.inspector.compare(agreed.busiest)
        if agreed.save:
            self._save(may_go_on=True)
        if batch.cursor["epoch"] > progress.cursor["epoch"]:  # nothing else shows a stream's end
            self._end_epoch()
            if self.monitor.reason_to_end:
                return
            if self.guest:
                self._begin_guests_epoch(self.guest, batches, batch.cursor["epoch"])
                return

        learner.recipe.step, context.epoch = progress.step + 1, batch.cursor["epoch"]
        if self.guest:
            self.guest.before_step()
        self.agreeing.ask_early(progress.step + 1, batch.cursor)
        if (outcomes := self._try_step(batch, agreed)) is None:
            batches.reload()
            return
        progress.advance(batch, outcomes.skipped)
        self.reporter.step(progress, outcomes, batch.size, agreed.weight)
        if self.guest:
            self.guest.after_step()
        is_in_vain = progress.step == progress.last_step and not progress.updates
        if learner.inspector.is_thorough and not self.guest:
            check_workers_see_data(learner)
        self.step.check_learning(outcomes, agreed, in_vain=progress.step * is_in_vain)
        if not outcomes.skipped:
            self.saver.prove_once(progress)

        self._evaluate_if_due()
        if self.saver.is_due(progress):
            self._save(may_go_on=progress.step < progress.last_step)
        if self.sizer and self.sizer.note_fit():
            batches.reload()

    def _next_batch(self, batches: Feed) -> tuple[LocalBatch, Agreement]:
        """A rank may hang or fail while it loads, and the finished steps are then still saved."""
        self.step.rescue.arm(self.progress.step + 1, None)
        with self.reporter.waiting():
            batch, error = next_batch(batches)
        batch = batch._replace(micro_batches=[m for m in batch.micro_batches if m.weight])
        self.split_check.offer(batch.samples)
        try:
            agreed = self.agreeing(batch, error)
        except Halt:
            self.step.rescue.disarm()
            raise
        self.step.rescue.disarm()
        return batch, agreed

    def _try_step(self, batch: LocalBatch, agreed: Agreement) -> Outcomes | None:
        """None if the step has run out of memory, and is to be run again in smaller pieces."""
        try:
            return self.step(batch.micro_batches, agreed)
        except Exception as error:
            # A guest has been told of the step already.
            if self.guest or not (self.sizer and self.sizer.can_help(error) and self.step.undo()):
                raise
        self.sizer.lower()
        return None

    def _end_epoch(self) -> None:
        progress = self.progress
        self.learner.recipe.step, context.epoch = progress.step, progress.cursor["epoch"]
        if self.evaluation and self.settings.eval_every == "epoch":
            self.monitor.note(progress.evaluation or self._evaluate(), ends_epoch=True)
            if self.saver.is_due(progress):
                self._save(may_go_on=True)

    def _begin_guests_epoch(self, guest: Guest, batches: Feed, epoch: int) -> None:
        """Its hooks may change the data set, so the epoch's first batch is loaded again."""
        self.reporter.results(self.progress, guest.next_epoch(self.progress.evaluation))
        self.progress.cursor = {"epoch": epoch, "offset": 0}
        batches.reload()

    def _evaluate_if_due(self) -> None:
        is_last = self.progress.step == self.progress.last_step
        if self.evaluation and (is_last or self.settings.evaluates_at(self.progress.step)):
            if is_last:
                self._save()  # first, so that not even a crash in the evaluation costs the training
            self.monitor.note(self._evaluate(is_saved=is_last))

    def _evaluate(self, is_saved: bool = False) -> dict[str, float]:
        assert self.evaluation
        self.learner.recipe.step = self.progress.step
        with self.reporter.off_the_clock():
            metrics = self.evaluation(self.should_stop, is_saved=is_saved)
        self.reporter.results(self.progress, metrics)
        return metrics

    def _save(self, *, after_failure: bool = False, may_go_on: bool = False) -> None:
        with self.reporter.off_the_clock():
            self.reporter.sync()  # a checkpoint must never be ahead of the metrics
            self.saver.save(self.progress, after_failure=after_failure, may_go_on=may_go_on)
