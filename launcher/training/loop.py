"""The training loop."""

import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field

from launcher.base.errors import Failure
from launcher.data.loader import load
from launcher.data.sources import LocalBatch, Source
from launcher.runs.settings import TrainSettings
from launcher.training.control import Agreement, agree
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
    source: Source
    update: Update
    evaluation: Evaluation | None
    saver: Saver
    reporter: Reporter
    progress: Progress
    should_stop: Callable[[], bool]  # also tells the watchdog that this rank is alive
    _stuck: int = field(default=0, init=False)

    def run(self) -> bool:
        """Train to the last step and return True, or until asked to stop. Both end with a save."""
        progress = self.progress
        batches = load(
            self.source,
            progress.cursor,
            epochs=None,
            first_step=progress.step + 1,
            workers=self.settings.workers,
            pin=self.learner.hardware.pins_memory,
        )
        with closing(batches):
            going = self._evaluate_if_due()  # a stop may have cut one short
            while going and progress.step < progress.last_step:
                asked = time.perf_counter()
                batch = next(batches)
                self.reporter.waited(time.perf_counter() - asked)
                mine = [micro for micro in batch.micro_batches if micro.weight]
                agreed = agree(
                    self.learner.world,
                    mine,
                    batch.size,
                    stop=self.should_stop(),
                    save=self.saver.is_overdue(),
                )
                if agreed.stop:
                    going = False
                    break
                if agreed.save:
                    self._save()

                self.learner.recipe.step = progress.step + 1
                outcome = self.update(mine, agreed)
                self._account(batch, agreed, outcome)

                going = self._evaluate_if_due()
                if self.saver.is_due(progress):
                    self._save()
        self._save()
        return going

    def _account(self, batch: LocalBatch, agreed: Agreement, outcome: Outcome) -> None:
        progress = self.progress
        progress.advance(batch.cursor, outcome.skipped)
        self.reporter.step(progress, outcome, batch.size, agreed.weight)
        self.learner.check_still_frozen()

        # Skips that lower the loss scale are how fp16 finds it, and are not held against the run.
        if not outcome.skipped:
            self._stuck = 0
        elif self.update.phase.loss_scale == outcome.loss_scale:
            self._stuck += 1
        learnt_nothing = progress.step == progress.last_step and not progress.updates
        if self._stuck >= self.settings.max_skipped or learnt_nothing:
            count = progress.step if learnt_nothing else self._stuck
            cause = "the gradient was not finite" if agreed.weight else "the batch had weight 0"
            raise Failure(
                f"the last {count} steps were all skipped: {cause}.\nCheck the data and the loss; "
                "try a lower optimizer.lr or precision.initial_scale, or precision=32."
            )

    def _evaluate_if_due(self) -> bool:
        """Returns False if a stop cut it short."""
        progress, every = self.progress, self.settings.eval_every
        due = progress.step == progress.last_step or (every and progress.step % every == 0)
        if not (due and self.evaluation and progress.step) or progress.evaluated:
            return True
        self.learner.recipe.step = progress.step
        with self.reporter.off_the_clock():
            metrics = self.evaluation(self.should_stop)
        if metrics is None:
            return False
        progress.evaluated, progress.eval_loss = True, metrics["eval_loss"]
        self.reporter.evaluation(progress, metrics)
        return True

    def _save(self) -> None:
        with self.reporter.off_the_clock():
            self.reporter.sync()  # a checkpoint must never be ahead of the metrics
            self.saver.save(self.progress)
