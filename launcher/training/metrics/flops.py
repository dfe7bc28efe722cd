"""The FLOPs behind a run's `tflops` and `mfu`, and behind those of `estimate`."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from launcher.model.flops import FlopCounterMode


class FlopsCounter:
    """Measures, by phase, what a training pass costs for each item that `weight` counts.

    Counting slows a pass down, so only the passes for which `is_due` is true are counted.
    """

    sees_compiled_code = FlopCounterMode.sees_compiled_code

    def __init__(self, is_due: Callable[[], bool]) -> None:
        self._is_due = is_due
        self._flops: dict[str, float] = defaultdict(float)
        self._items: dict[str, float] = defaultdict(float)

    def per_item(self, phases: Iterable[str]) -> float:
        """The FLOPs of one item through each of these phases, as far as they have been counted."""
        return sum(self._flops[name] / self._items[name] for name in phases if name in self._items)

    def around_pass(self, phase: str, items: float) -> AbstractContextManager[Any]:
        return self._counting(phase, items) if items and self._is_due() else nullcontext()

    @contextmanager
    def _counting(self, phase: str, items: float) -> Iterator[None]:
        counter = FlopCounterMode()
        with counter:
            yield
        self._flops[phase] += counter.total
        self._items[phase] += items
