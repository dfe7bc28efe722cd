"""Call the callbacks' hooks, and keep the ranks together while users' code runs in them.

A hook may behave differently from rank to rank: one rank reads the metrics, asks to stop, or
raises. So each rank reports what it has reached, in a small all-gather over gloo, whenever it reads
the metrics, enters `whole_model` or finishes the hook. A rank that has finished keeps serving the
others' reads until they have finished too.
"""

import math
import os
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from enum import IntEnum
from typing import Any

from torch import nn

from launcher.base.errors import Failure
from launcher.callback import overrides
from launcher.framework import FRAMEWORK_CALLBACK
from launcher.records.metrics import Row
from launcher.running import Requests, bindings
from launcher.training.checkpointing.callback_state import CallbackState
from launcher.training.full_weights import FullWeights
from launcher.training.metrics.reporter import Reporter
from launcher.training.state import TrainerState
from launcher.training.step import TrainStep
from launcher.training.sync import StopTraining

_HOOKS = [
    f"on_{what}_{when}"
    for what in ("train", "epoch", "step", "evaluation")
    for when in ("start", "end")
]
_DATA_HOOKS = ("on_train_start", "on_epoch_start", "on_epoch_end")  # the loader restarts after them


class _Position(IntEnum):
    """Where in a hook a rank waits for the others."""

    FINISHED = 0
    READING_METRICS = 1
    ENTERING_WHOLE_MODEL = 2
    FAILED = 3


class CallbackList:
    """The trainer's view of all callbacks. Every rank calls each method at the same point.

    A hook that no callback overrides costs nothing. An error in a hook raises `StopTraining` on all
    ranks, so that the completed steps are saved. `last_chances` has the steps at which a hang would
    not be followed by a restart.
    """

    def __init__(
        self,
        saved: CallbackState,
        train_step: TrainStep,
        state: TrainerState,
        reporter: Reporter,
        last_chances: Container[int],
    ) -> None:
        runner, callbacks = train_step.runner, saved.callbacks
        self._saved, self._state, self._reporter = saved, state, reporter
        self._phases, self._recovery = train_step.phases, train_step.recovery
        self._world, self._recipe_state = runner.world, runner.inspector.state
        self._hooks = {
            hook: {n: getattr(each, hook) for n, each in callbacks.items() if overrides(each, hook)}
            for hook in _HOOKS
        }
        self._weights = FullWeights(runner) if callbacks else None
        # A framework's callback synchronises its ranks itself, which saves two collectives a step.
        self._syncs_steps = bool(callbacks.keys() - {FRAMEWORK_CALLBACK} or runner.hooks)
        self._epoch_has_steps = saved.is_restored  # and has not been ended yet
        self._stop: StopTraining | None = None
        self._logs_at = runner.settings.train.logs_at
        self._hook, self._last_chances = "", last_chances
        self.may_change_data = any(self._hooks[hook] for hook in _DATA_HOOKS)
        bindings.process = os.getpid()

    @property
    def has_seen_evaluation(self) -> bool:
        """Whether the state is from after this step's evaluation."""
        return self._saved.has_seen_evaluation

    def on_train_start(self) -> None:
        # A resume repeats this hook, which must not reset what the checkpoint has restored.
        keep_restored_state = self._recipe_state.snapshot()
        self._call("on_train_start")
        keep_restored_state()
        if not self._saved.is_restored:
            self._call("on_epoch_start")

    def on_train_end(self) -> None:
        self._call("on_train_end")

    def on_epoch_end(self) -> None:
        if self._epoch_has_steps:
            self._epoch_has_steps = False
            self._hold("on_epoch_end", "on_epoch_start")
            self._call("on_epoch_end")

    def on_epoch_start(self) -> None:
        self._call("on_epoch_start")
        self._saved.release("on_epoch_end")

    def on_step_start(self) -> None:
        if hooks := self._hooks["on_step_start"]:
            if names := hooks.keys() - {FRAMEWORK_CALLBACK}:  # whose hook is safe to repeat
                self._saved.hold("on_step_start", names, self._recipe_state.snapshot())
            self._call_in_step("on_step_start")

    def on_step_end(self) -> None:
        self._saved.release("on_step_start")
        self._saved.has_seen_evaluation, self._epoch_has_steps = False, True
        if self._hooks["on_step_end"] or bindings.requests or self._syncs_steps:
            metrics = _LazyMetrics(self._read_metrics)
            self._call_in_step("on_step_end", metrics)
            metrics.expire()

    def on_evaluation_start(self) -> None:
        if not self._saved.has_seen_evaluation:
            self._hold("on_evaluation_start", "on_evaluation_end")
            self._call("on_evaluation_start")

    def on_evaluation_end(self, metrics: Row) -> None:
        if not self._saved.has_seen_evaluation:
            values = {name: math.nan if value is None else value for name, value in metrics.items()}
            self._call("on_evaluation_end", values)
            self._saved.has_seen_evaluation = True
            self._saved.release("on_evaluation_start")

    def exchange_requests(self) -> None:
        """Act on what any rank has asked through `context` outside a hook."""
        self._wait_for_ranks(_Position.FINISHED)
        self._reporter.log_added_values()

    def _hold(self, *hooks: str) -> None:
        """Have checkpoints ignore what these hooks change, until the last of them has run."""
        if names := {name for hook in hooks for name in self._hooks[hook]}:
            has_users = bool(names - {FRAMEWORK_CALLBACK})
            restore = self._recipe_state.snapshot(everything=True) if has_users else lambda: None
            self._saved.hold(hooks[0], names, restore)

    def _call(self, hook: str, *arguments: Any) -> None:
        if self._hooks[hook]:
            with self._recipe_state.changing_data() if hook in _DATA_HOOKS else nullcontext():
                self._call_and_wait(hook, arguments)
            self._reporter.log_added_values()

    def _call_in_step(self, hook: str, *arguments: Any) -> None:
        # What a framework's hooks log for a step must be known before its row is written.
        is_logged = hook == "on_step_end" and self._logs_at(self._state.step, self._state.last_step)
        if self._syncs_steps or self._world.size == 1 or is_logged:
            self._call_and_wait(hook, arguments)
        else:
            self._call_each(hook, arguments)

    def _call_and_wait(self, hook: str, arguments: tuple[Any, ...]) -> None:
        """If another rank is lost in the wait, `Recovery` stays armed, so that this one saves."""
        error: Exception | None = None
        try:
            try:
                self._call_each(hook, arguments)
                # Rank 0 may have more to do in a hook, and a resume repeats only a step's first.
                is_done = self._world.rank == 0 or hook == "on_step_start"
                self._recovery.arm_between_steps(self._state.step + 1, allows_saving_alone=is_done)
            except StopTraining:  # all ranks have raised it
                raise
            except Exception as caught:
                error = caught
            except SystemExit:
                error = Failure(
                    f"{hook}() has called sys.exit().\nUse context.stop() to end a run."
                )
            self._wait_for_ranks(_Position.FAILED if error else _Position.FINISHED, error)
        except StopTraining:
            self._recovery.disarm()
            raise
        self._recovery.disarm()

    def _call_each(self, hook: str, arguments: tuple[Any, ...]) -> None:
        self._hook = hook
        bindings.is_between_updates, bindings.whole_model = True, self._whole_model
        try:
            for name, method in self._hooks[hook].items():
                if name != FRAMEWORK_CALLBACK:  # which comes first, and may write to the weights
                    self._allow_emergency_save()
                method(*arguments)
        finally:
            bindings.is_between_updates, bindings.whole_model = False, None

    def _allow_emergency_save(self) -> None:
        """So that a hook that hangs does not cost the completed steps.

        A restart from this step would skip the rest of `on_step_end`, so the first goes back.
        """
        if self._hook != "on_step_end" or self._state.step in self._last_chances:
            self._recovery.arm_between_steps(self._state.step + 1, allows_saving_alone=False)

    def _read_metrics(self) -> Row:
        self._wait_for_ranks(_Position.READING_METRICS)
        return self._reporter.step_metrics()

    @contextmanager
    def _whole_model(self) -> Iterator[nn.Module]:
        assert self._weights
        self._wait_for_ranks(_Position.ENTERING_WHOLE_MODEL)
        self._recovery.disarm()  # the model is about to leave its training state
        with self._weights.for_reading(self._phases) as model:
            yield model
        self._allow_emergency_save()

    def _wait_for_ranks(self, position: _Position, error: Exception | None = None) -> None:
        """Return once all ranks are at `position`, or once this rank may read the metrics."""
        while self._stop is None:
            rows = self._world.gather_numbers([position, bool(bindings.requests)])
            positions = {row[0] for row in rows}
            if any(row[1] for row in rows):
                self._apply_requests()
            if _Position.FAILED in positions:
                self._stop = StopTraining(error, is_failure=True)
            elif _Position.READING_METRICS in positions:
                self._reporter.step_metrics()  # an all-reduce, which every rank must join
                if position is _Position.READING_METRICS:
                    return
            elif len(positions) > 1:
                failure = Failure(
                    "a callback enters context.whole_model() on only some ranks.\nAll must enter "
                    "it together, so decide by context.step or the metrics, and not by the clock."
                )
                self._stop = StopTraining(failure, is_failure=True)
            else:
                return
        raise self._stop  # again, if a callback has caught it

    def _apply_requests(self) -> None:
        own, bindings.requests = bindings.requests, Requests()
        for requests in reversed(self._world.gather(own)):  # so that the lowest rank's count
            self._state.stop_reason = requests.stop_reason or self._state.stop_reason
            self._state.save_requested |= requests.save
            self._reporter.add_values(requests.values)


class _LazyMetrics(Mapping[str, Any]):
    """The `metrics` of `on_step_end`, which are reduced over the ranks when they are first read."""

    def __init__(self, read: Callable[[], Row]) -> None:
        self._read: Callable[[], Row] | None = read
        self._values: Row | None = None

    def expire(self) -> None:
        self._read = None

    def _row(self) -> Row:
        if self._values is None:
            if self._read is None:
                raise Failure(
                    "a callback reads a step's metrics after on_step_end() has returned.\n"
                    "Keep dict(metrics) instead."
                )
            self._values = self._read()
        return self._values

    def __getitem__(self, name: str) -> Any:
        return self._row()[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._row())

    def __len__(self) -> int:
        return len(self._row())

    def __repr__(self) -> str:
        return repr(self._row())
