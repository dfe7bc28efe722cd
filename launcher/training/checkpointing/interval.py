"""`checkpoint.every_minutes`: when the clock calls for a save."""

import math
import time

from launcher.records.plan import Plan
from launcher.records.record import Record

_CALM_SHARE, _LARGEST_SHARE = 0.01, 0.1  # of the time that saves may take
_SHORTEST_CALM_SECONDS = 30.0
_REGULAR_SECONDS = 1800.0
_ASSUMED_SECONDS, _ASSUMED_BYTES_PER_SECOND = 0.1, 2e8  # until a save has been timed


def interim_seconds(cost: float, elapsed: float, faults: int) -> float:
    """The interval between saves that cost so many seconds each.

    It is Young's optimum, sqrt(2 * cost * mean time between faults), with one more fault than the
    run has seen in its `elapsed` seconds, so that a calm one has an estimate too.
    """
    optimum = math.sqrt(2 * cost * elapsed / (faults + 1))
    if faults:
        return max(optimum, cost / _LARGEST_SHARE)
    return max(optimum, cost / _CALM_SHARE, _SHORTEST_CALM_SECONDS)


class SaveInterval:
    """The `Checkpointer`'s clock. Each rank has one, and that of rank 0 decides.

    Under `auto`, one save in each half hour is a regular checkpoint. The others are interim ones,
    which only bound what a fault can cost: the next save replaces each, so none pushes out a
    checkpoint that the user has asked to keep. `age` is that of the newest regular one, in seconds.
    """

    def __init__(self, plan: Plan, record: Record, has_interim: bool, age: float | None) -> None:
        self.cost = record.save_seconds
        self._minutes = plan.checkpoint.every_minutes
        self.has_interim = has_interim and self._minutes == "auto"
        # Faults after which the ranks saved all their steps give no reason to save more often.
        self._faults = sum(each["lost_steps"] > 0 for each in record.incidents)
        self._born_at = time.monotonic() - record.allocated_seconds
        self._saved_at = self._regular_at = time.monotonic()
        if self.has_interim:  # or a run that keeps restarting would never make a regular one
            self._regular_at -= record.allocated_seconds if age is None else age
        self._due_at = self._next()

    def assume_size(self, size: int) -> None:
        """Estimate the cost from the bytes that a rank writes, unless it is known."""
        self.note_cost(self.cost or _ASSUMED_SECONDS + size / _ASSUMED_BYTES_PER_SECOND)

    def note_cost(self, seconds: float) -> None:
        self.cost = seconds
        self._due_at = self._next()

    def note_save(self, is_interim: bool) -> None:
        self._saved_at = time.monotonic()
        if not is_interim:
            self._regular_at = self._saved_at
        self._due_at = self._next()

    def is_due(self) -> bool:
        return time.monotonic() > self._due_at

    def is_regular_due(self) -> bool:
        return time.monotonic() > self._next_regular()

    def _next(self) -> float:
        if not self.has_interim:
            return self._next_regular()
        elapsed = self._saved_at - self._born_at
        seconds = interim_seconds(self.cost, elapsed, self._faults) if self.cost else math.inf
        return self._saved_at + min(seconds, self._regular_seconds())

    def _next_regular(self) -> float:
        return self._regular_at + self._regular_seconds()

    def _regular_seconds(self) -> float:
        if self._minutes == "auto":
            return max(_REGULAR_SECONDS, (self.cost or 0) / _CALM_SHARE)
        return 60 * (self._minutes or math.inf)
