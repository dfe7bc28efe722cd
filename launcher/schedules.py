"""Learning-rate schedules, chosen with `scheduler=`.

They keep no state: the rate is a function of the number of updates, so a resume has nothing to
restore. To add one, subclass `Schedule` and override `decay`.
"""

import math
from typing import Any, Literal, NamedTuple

from launcher.values import Count, Fraction, Natural, NonNegative

__all__ = ["Constant", "Cosine", "Linear", "Plateau", "Schedule", "WarmupStableDecay"]


class Schedule:
    """A warm-up, and then the decay that a subclass defines.

    Every rank builds its own, so both methods must depend only on their arguments and on the
    constructor's.
    """

    def __init__(
        self, warmup_steps: Natural = 0, warmup: Literal["linear", "log"] = "linear"
    ) -> None:
        """The rate rises over `warmup_steps` updates. A subclass passes these arguments on."""
        self.warmup_steps = warmup_steps
        self.warmup = warmup

    def factor(self, updates: int, total: int) -> float:
        """What multiplies each group's base rate in the next update, after `updates` of `total`.

        Every rank calls it as training starts or resumes, and after each step that was not skipped.
        Override it only if `decay` cannot express the schedule.
        """
        if updates >= self.warmup_steps:
            return self.decay((updates - self.warmup_steps) / max(1, total - self.warmup_steps))
        if self.warmup == "log" and self.warmup_steps > 1:
            return math.log(updates + 1, self.warmup_steps)
        return (updates + 1) / self.warmup_steps

    def decay(self, progress: float) -> float:
        """The factor after the warm-up. `factor` calls it, with `progress` going from 0 to 1."""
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


class WarmupStableDecay(Linear):
    """Keeps the full rate, and falls in the last `decay_steps`: by default, a fifth of the run."""

    def __init__(
        self,
        decay_steps: Count | None = None,
        shape: Literal["linear", "cosine", "1-sqrt"] = "linear",
        **common: Any,
    ) -> None:
        super().__init__(**common)
        self.decay_steps = decay_steps
        self.shape = shape

    def factor(self, updates: int, total: int) -> float:
        start = max(self.warmup_steps, total - (self.decay_steps or total // 5))
        if updates < self.warmup_steps:
            return super().factor(updates, total)
        return self.decay(max(0, updates - start) / max(1, total - start))

    def decay(self, progress: float) -> float:
        if self.shape == "cosine":
            return super().decay((1 - math.cos(math.pi * progress)) / 2)
        return super().decay(math.sqrt(progress) if self.shape == "1-sqrt" else progress)


class PlateauState(NamedTuple):
    """The state of a `Plateau` schedule, which the trainer keeps and checkpoints."""

    best: float | None = None
    stalled: int = 0  # evaluations since the best, or since the rate was lowered
    ratio: float = 1.0  # of the full rate


class Plateau(Schedule):
    """Multiplies the rate by `factor` after more than `patience` evaluations without improvement.

    An improvement must be more than `threshold` times the best value so far. The rate stops at
    `final_ratio` of the full rate.
    """

    def __init__(
        self,
        factor: Fraction = 0.5,
        patience: Natural = 2,
        threshold: NonNegative = 1e-4,
        final_ratio: Fraction = 0.0,
        **warmup: Any,
    ) -> None:
        super().__init__(**warmup)
        self.reduction, self.patience = factor, patience
        self.threshold, self.final_ratio = threshold, final_ratio

    def after(self, stall: PlateauState, cost: float) -> PlateauState:
        """The state after one more evaluation. A lower `cost` is better."""
        needed = math.inf if stall.best is None else stall.best - self.threshold * abs(stall.best)
        if cost < needed:
            return PlateauState(cost, 0, stall.ratio)
        if stall.stalled < self.patience:
            return stall._replace(stalled=stall.stalled + 1)
        return PlateauState(stall.best, 0, max(self.final_ratio, stall.ratio * self.reduction))
