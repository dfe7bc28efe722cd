"""The training loop."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from launcher.data.sources import LocalBatch
from launcher.running import context
from launcher.runs.settings import TrainSettings
from launcher.training.control import Halt, agree, next_batch
from launcher.training.evaluation import Evaluation
from launcher.training.learner import Learner
from launcher.training.monitor import Monitor
from launcher.training.progress import Progress
from launcher.training.reporter import Reporter
from launcher.training.saver import Saver
from launcher.training.step import Step


@dataclass
class Loop:
    """Takes a run from where it stands to its end: load, agree, step, evaluate, save."""

    settings: TrainSettings
    learner: Learner
    step: Step
    evaluation: Evaluation | None
    monitor: Monitor
    saver: Saver
    reporter: Reporter
    progress: Progress
    should_stop: Callable[[], bool]  # also tells the watchdog that this rank is alive

    def run(self, batches: Iterator[LocalBatch]) -> bool:
        """Train to the end and return True, or until asked to stop. Both end with a save."""
        try:
            self._catch_up()
            while self.progress.step < self.progress.last_step and not self.monitor.reason_to_end:
                self._take_step(batches)
        except Halt as halt:
            if self.saver.has_unsaved_steps(self.progress) or not halt.is_failure:
                self._save(after_failure=halt.is_failure)
            if halt.error:
                raise halt.error from halt.error.__cause__
            return False
        self._save()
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

    def _take_step(self, batches: Iterator[LocalBatch]) -> None:
        learner, progress = self.learner, self.progress
        with self.reporter.waiting():
            batch, error = next_batch(batches)
        batch = batch._replace(micro_batches=[m for m in batch.micro_batches if m.weight])
        agreed = agree(
            learner.world,
            batch,
            stop=self.should_stop(),
            error=error or self.reporter.error,
            save=self.saver.is_overdue(),
            compare=learner.inspector.has_news,
        )
        if agreed.compare:
            learner.inspector.compare(agreed.busiest)
        if agreed.save:
            self._save()

        learner.recipe.step, context.epoch = progress.step + 1, batch.cursor["epoch"]
        outcomes = self.step(batch.micro_batches, agreed)
        progress.advance(batch, outcomes.skipped)
        self.reporter.step(progress, outcomes, batch.size, agreed.weight)
        is_in_vain = progress.step == progress.last_step and not progress.updates
        self.step.check_learning(outcomes, agreed, in_vain=progress.step * is_in_vain)
        if not outcomes.skipped:
            self.saver.prove_once(progress)

        self._evaluate_if_due()
        if self.saver.is_due(progress):
            self._save()

    def _evaluate_if_due(self) -> None:
        progress, every = self.progress, self.settings.eval_every
        is_last = progress.step == progress.last_step
        if not (self.evaluation and (is_last or (every and progress.step % every == 0))):
            return
        if is_last:
            self._save()  # first, so that not even a crash in the evaluation costs the training
        self.learner.recipe.step = progress.step
        with self.reporter.off_the_clock():
            metrics = self.evaluation(self.should_stop, is_saved=is_last)
        self.reporter.evaluation(progress, metrics)
        self.monitor.note(metrics)

    def _save(self, after_failure: bool = False) -> None:
        with self.reporter.off_the_clock():
            self.reporter.sync()  # a checkpoint must never be ahead of the metrics
            self.saver.save(self.progress, after_failure)
