"""Time a rank's own work in the forward passes of some steps, for the `StragglerDetector`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from launcher.hardware import Hardware
from launcher.model.engine_hooks import EngineHooks

_EVERY = 5  # steps, or `train.log_every` if that is more


def is_sampled_step(step: int, log_every: int) -> bool:
    return step % log_every == 0 and step % _EVERY < log_every


class ForwardStopwatch:
    """It runs on the device's clock, except in `hooks`, where an engine waits for weights.

    A backward pass is left out, since every rank waits in it for the slowest.
    """

    def __init__(self, hardware: Hardware, hooks: EngineHooks) -> None:
        self._hardware, self._hooks = hardware, hooks
        self._marks: list[Any] = []  # starts and stops, in turn
        self._weight, self._step = 0.0, 0

    @contextmanager
    def running(self, step: int, weight: float) -> Iterator[None]:
        if step != self._step:
            self._marks, self._weight, self._step = [], 0.0, step
        self._weight += weight
        with self._hooks.wrapped(self._pausing) if self._hooks else nullcontext():
            self._mark()
            try:
                yield
            finally:
                self._mark()

    def read(self, step: int) -> tuple[float, float]:
        """The seconds of a step's passes, and the weight of their micro-batches."""
        if step != self._step:
            return 0.0, 0.0
        pairs = zip(self._marks[::2], self._marks[1::2], strict=True)
        return sum(self._hardware.seconds_between(*pair) for pair in pairs), self._weight

    def _mark(self) -> None:
        self._marks.append(self._hardware.timestamp())

    def _pausing(self, hook: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any, **keywords: Any) -> Any:
            self._mark()
            try:
                return hook(*arguments, **keywords)
            finally:
                self._mark()

        return call
