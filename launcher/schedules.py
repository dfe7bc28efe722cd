"""Learning-rate schedules. Each is a function of the number of updates, so it has no state."""

import math
from typing import Any, Literal

from launcher.values import Fraction, Natural

__all__ = ["Constant", "Cosine", "Linear", "Schedule"]


class Schedule:
    """A warm-up, and then the decay that a subclass defines."""

    def __init__(
        self, warmup_steps: Natural = 0, warmup: Literal["linear", "log"] = "linear"
    ) -> None:
        self.warmup_steps = warmup_steps
        self.warmup = warmup

    def factor(self, updates: int, total: int) -> float:
        """What multiplies each group's rate in the update that follows `updates` others."""
        if updates >= self.warmup_steps:
            return self.decay((updates - self.warmup_steps) / max(1, total - self.warmup_steps))
        if self.warmup == "log" and self.warmup_steps > 1:
            return math.log(updates + 1, self.warmup_steps)
        return (updates + 1) / self.warmup_steps

    def decay(self, progress: float) -> float:
        """The factor after warm-up, as `progress` goes from 0 to 1."""
        return 1.0


class Constant(Schedule):
    """Keeps the full rate after the warm-up."""


class Linear(Schedule):
    """Falls in a straight line to `final_ratio` of the full rate."""

    def __init__(self, final_ratio: Fraction = 0.0, **warmup: Any) -> None:
        super().__init__(**warmup)
        self.final_ratio = final_ratio

    def decay(self, progress: float) -> float:
        return 1 - (1 - self.final_ratio) * progress


class Cosine(Linear):
    """Falls along half a cosine to `final_ratio` of the full rate."""

    def decay(self, progress: float) -> float:
        return super().decay((1 - math.cos(math.pi * progress)) / 2)
