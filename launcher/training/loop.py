"""The training loop."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from launcher.base.errors import Failure
from launcher.data.sources import LocalBatch
from launcher.runs.settings import TrainSettings
from launcher.training.control import Agreement, Halt, agree, next_batch
from launcher.training.evaluation import Evaluation
from launcher.training.learner import Learner
from launcher.training.progress import Progress
from launcher.training.reporter import Reporter
from launcher.training.saver import Saver
from launcher.training.update import Outcome, Update


@dataclass
class Loop:
    """Takes a run from where it stands to its end: load, agree, update, evaluate, save."""

    settings: TrainSettings
    learner: Learner
    update: Update
    evaluation: Evaluation | None
    saver: Saver
    reporter: Reporter
    progress: Progress
    should_stop: Callable[[], bool]  # also tells the watchdog that this rank is alive
    _stuck: int = field(default=0, init=False)

    def run(self, batches: Iterator[LocalBatch]) -> bool:
        """Train to the last step and return True, or until asked to stop. Both end with a save."""
        try:
            self._evaluate_if_due()  # a stop may have cut one short
            while self.progress.step < self.progress.last_step:
                self._step(batches)
        except Halt as halt:
            if self.saver.has_unsaved_steps(self.progress) or not halt.is_failure:
                self._save(after_failure=halt.is_failure)
            if halt.error:
                raise halt.error from halt.error.__cause__
            return False
        self._save()
        return True

    def _step(self, batches: Iterator[LocalBatch]) -> None:
        learner, progress = self.learner, self.progress
        with self.reporter.waiting():
            batch, error = next_batch(batches)
        batch = batch._replace(micro_batches=[m for m in batch.micro_batches if m.weight])
        agreed = agree(
            learner.world,
            batch,
            stop=self.should_stop(),
            error=error,
            save=self.saver.is_overdue(),
            compare=learner.inspector.has_news,
        )
        if agreed.compare:
            learner.inspector.compare(agreed.busiest)
        if agreed.save:
            self._save()

        learner.recipe.step = progress.step + 1
        outcome = self.update(batch.micro_batches, agreed)
        self._account(batch, agreed, outcome)
        if not outcome.skipped:
            self.saver.prove_once(progress)

        self._evaluate_if_due()
        if self.saver.is_due(progress):
            self._save()

    def _account(self, batch: LocalBatch, agreed: Agreement, outcome: Outcome) -> None:
        progress = self.progress
        progress.advance(batch, outcome.skipped)
        self.reporter.step(progress, outcome, batch.size, agreed.weight)

        # Skips that lower the loss scale are how fp16 finds it, and are not held against the run.
        if not outcome.skipped:
            self._stuck = 0
        elif self.update.phase.loss_scale == outcome.loss_scale:
            self._stuck += 1
        learnt_nothing = progress.step == progress.last_step and not progress.updates
        if self._stuck >= self.settings.max_skipped or learnt_nothing:
            count = progress.step if learnt_nothing else self._stuck
            cause = "the gradient was not finite" if agreed.weight else "the batch had weight 0"
            failure = Failure(
                f"the last {count} steps were all skipped: {cause}.\nCheck the data and the loss; "
                "try a lower optimizer.lr or precision.initial_scale, or precision=32."
            )
            raise Halt(failure, is_failure=True)

    def _evaluate_if_due(self) -> None:
        progress, every = self.progress, self.settings.eval_every
        is_last = progress.step == progress.last_step
        due = is_last or (every and progress.step % every == 0)
        if not (due and self.evaluation and progress.step) or progress.evaluated:
            return
        if is_last:
            self._save()  # first, so that not even a crash in the evaluation costs the training
        self.learner.recipe.step = progress.step
        with self.reporter.off_the_clock():
            metrics = self.evaluation(self.should_stop, is_saved=is_last)
        progress.evaluated, progress.eval_loss = True, metrics["eval_loss"]
        self.reporter.evaluation(progress, metrics)

    def _save(self, after_failure: bool = False) -> None:
        with self.reporter.off_the_clock():
            self.reporter.sync()  # a checkpoint must never be ahead of the metrics
            self.saver.save(self.progress, after_failure)
