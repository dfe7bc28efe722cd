"""The training loop. It decides when to step, log, evaluate and save; `step.py` does the maths."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass

from launcher.data.sources import LocalBatch
from launcher.distributed.status import Activity
from launcher.records.metrics import Row
from launcher.records.settings import TrainSettings
from launcher.running import set_position
from launcher.training.batches import BatchIterator
from launcher.training.callbacks import CallbackList
from launcher.training.checkpointing.checkpointer import Checkpointer
from launcher.training.clock import StepClock
from launcher.training.evaluation.evaluator import Evaluator
from launcher.training.evaluation.monitor import Monitor
from launcher.training.evaluation.pruner import Pruner
from launcher.training.metrics.reporter import Reporter
from launcher.training.rollouts import Rollouts
from launcher.training.state import TrainerState
from launcher.training.step import TrainStep
from launcher.training.step_sync import StepSync
from launcher.training.sync import GlobalBatchInfo, StopTraining


@dataclass
class Trainer:
    """Takes a run from its `state` to its end. Every rank runs it, and takes the same branches.

    A signal, or an error between steps on any one rank, raises `StopTraining` on all ranks, which
    then save. An error inside a step, or the loss of another rank, passes through `fit` to the
    `EmergencyCheckpoint` around it, which saves the last completed step.
    """

    settings: TrainSettings
    state: TrainerState
    batches: BatchIterator
    sync: StepSync
    rollouts: Rollouts | None  # if the recipe has a `@rollout`
    train_step: TrainStep
    callbacks: CallbackList
    evaluator: Evaluator | None  # None if the recipe has no held-out data
    monitor: Monitor
    pruner: Pruner | None  # in a search that ends poor trials early
    checkpointer: Checkpointer
    reporter: Reporter
    clock: StepClock
    around_step: Callable[[], AbstractContextManager[None]]  # profiles, and retries out of memory

    def fit(self) -> bool:
        """Train to the end and return True, or until asked to stop. Both end with a checkpoint."""
        try:
            self._start()
            while not self._is_done():
                with self.around_step():
                    self._iterate()
            self._finish()
        except StopTraining as stop:
            self.reporter.log_step()  # if a callback has kept it from being logged
            self.reporter.has_failed = stop.is_failure
            self.checkpointer.save_on_stop(stop.is_failure)
            stop.raise_own_error()
            return False
        return True

    def _iterate(self) -> None:
        with self.clock:
            batch, batch_info = self.sync.next_batch()
        if batch_info.has_requests:  # a rank's recipe has called `context.stop` or `context.save`
            self.callbacks.exchange_requests()
        if batch_info.save_is_overdue or self.state.save_requested:
            self.checkpointer.save(asynchronous=True, by_clock=not self.state.save_requested)
        if batch.epoch > self.state.epoch:  # only the next batch shows where a stream ends
            self._end_epoch()
            if self.callbacks.may_change_data and not self._is_done():
                self._start_epoch(batch.epoch)
                return  # the next iteration loads this batch again, with the hooks' changes
        if not self._is_done():
            self._step(batch, batch_info)

    def _step(self, batch: LocalBatch, batch_info: GlobalBatchInfo) -> None:
        set_position(self.state.step + 1, batch.epoch)
        self.callbacks.on_step_start()
        with self.clock:
            if self.rollouts:
                batch, batch_info = self.rollouts.for_step(batch, self.train_step.recovery)
            result = self.train_step(batch.micro_batches, batch_info)
        self.state.advance(batch, batch_info.weight, result.skipped)
        self.clock.finish_step()
        self.reporter.add_step(result, batch_info)
        self.callbacks.on_step_end()
        self.reporter.log_step()
        self.train_step.checks.check_progress(self.state, result, batch_info)
        self.checkpointer.check_saving_works()
        if self._is_evaluation_due():
            self._evaluate()
        if self.checkpointer.is_due():
            self.checkpointer.save(asynchronous=not self._is_done())

    def _start(self) -> None:
        set_position(self.state.step, self.state.epoch)
        self.callbacks.on_train_start()
        if self.callbacks.may_change_data:
            self.batches.reload()
        # The last process may have ended between a checkpoint and the evaluation of its step.
        if self.reporter.evaluation_from_log or self._is_evaluation_due():
            self._evaluate(known=self.reporter.evaluation_from_log)
        if self.checkpointer.has_best_evaluation():
            self.checkpointer.save()

    def _start_epoch(self, epoch: int) -> None:
        set_position(self.state.step, epoch)
        self.callbacks.on_epoch_start()
        self.batches.restart_at(epoch)

    def _end_epoch(self) -> None:
        set_position(self.state.step, self.state.epoch)
        if self.evaluator and self.settings.eval_every == "epoch":
            self._evaluate(known=self.state.evaluation, ends_epoch=True)
        if self.checkpointer.is_due_after_epoch():
            self.checkpointer.save(asynchronous=True)
        if not self._is_done():
            self.callbacks.on_epoch_end()

    def _finish(self) -> None:
        set_position(self.state.step, self.state.epoch)
        self.reporter.log_step()  # if `context.stop` has made it the last one
        self.checkpointer.save()  # first, so that a crash in the evaluation costs no training
        if self.evaluator and not self.state.is_evaluated:
            self._evaluate(is_final=True)
            self.checkpointer.save()  # adds the metrics to that checkpoint
        self.callbacks.on_epoch_end()
        self.callbacks.on_train_end()

    def _evaluate(
        self, known: Row | None = None, *, ends_epoch: bool = False, is_final: bool = False
    ) -> None:
        """`known` has the metrics, if an earlier process has already evaluated this step."""
        self.callbacks.on_evaluation_start()
        # A checkpoint from before the evaluation lacks what that has changed, if it changes any.
        has_effects = self.evaluator and self.evaluator.changes_state
        if not (metrics := known) or (has_effects and not self.callbacks.has_seen_evaluation):
            assert self.evaluator
            with self.clock.during(Activity.EVALUATING), self.reporter.off_the_clock():
                metrics = self.evaluator(is_saved=is_final)
            self.reporter.log_results({} if known else metrics)
        self.monitor.update(metrics, ends_epoch)
        self.callbacks.on_evaluation_end(metrics)
        if self.pruner and not self._is_done():
            self.pruner.stop_if_poor(metrics)

    def _is_evaluation_due(self) -> bool:
        """The evaluation of the last step is left to `_finish`."""
        is_due = self.state.step > 0 and self.settings.evaluates_at(self.state.step)
        return is_due and self.evaluator is not None and not self._is_done()

    def _is_done(self) -> bool:
        state = self.state
        return state.step >= state.last_step or bool(state.stop_reason or self.monitor.stop_reason)
