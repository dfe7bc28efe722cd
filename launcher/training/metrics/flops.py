"""The FLOPs behind a run's `tflops` and `mfu`."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from launcher.model.flops import FlopCounterMode
from launcher.training.runner import ModelRunner


class FlopsCounter:
    """Learns what one phase costs for each item that `weight` counts.

    Counting slows a pass down, so only the passes that are watched closely anyway are counted,
    and only on a device whose peak is known.
    """

    def __init__(self, runner: ModelRunner) -> None:
        self._inspector, self._recipe = runner.inspector, runner.recipe
        self._profiled = runner.settings.train.profiled_steps
        can_count = FlopCounterMode.sees_compiled_code or not runner.settings.train.compile
        self._is_on = can_count and runner.peak_flops is not None
        self._flops = self._items = 0.0

    @property
    def flops_per_item(self) -> float:
        return self._flops / self._items if self._items else 0.0

    def around_pass(self, items: float) -> AbstractContextManager[Any]:
        is_counted = self._is_on and self._inspector.runs_full_checks and items
        if not is_counted or self._recipe.step in self._profiled:
            return nullcontext()
        return self._counting(items)

    @contextmanager
    def _counting(self, items: float) -> Iterator[None]:
        counter = FlopCounterMode()
        with counter:
            yield
        self._flops += counter.total
        self._items += items
