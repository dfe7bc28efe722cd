"""Name a rank that is steadily slower than the others. All wait for it, so none looks slow."""

import math
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from launcher.training.runner import ModelRunner

_SLOWER = 1.25  # times the median
_AT_LEAST_SECONDS = 0.005  # a step
_STEADY = 0.9  # the share of the latest readings in which it was
_READINGS = 20


class StragglerDetector:
    """Compares the ranks' own times for loading and for the forward passes, on some logged steps.

    It is a `Rider` of those steps' metrics, so it sends no message. `nodes` has each rank's node.
    """

    def __init__(
        self,
        runner: ModelRunner,
        step: int,
        nodes: Sequence[str],
        seconds_waited: Callable[[], float],
    ) -> None:
        self.slow_ranks: list[dict[str, Any]] = []
        self._runner, self._nodes, self._seconds_waited = runner, nodes, seconds_waited
        self._step, self._waited = step, 0.0  # at the last reading
        self._excess: deque[np.ndarray] = deque(maxlen=_READINGS)  # each rank's, or 0

    def is_due(self) -> bool:
        return self._runner.step > self._step and self._runner.is_timed

    def numbers(self) -> list[float]:
        """Each rank's seconds, and then each rank's weight. This rank fills in its own."""
        runner, data = self._runner, self._runner.world.data
        seconds, weight = runner.stopwatch.read(runner.step)
        loading = (self._seconds_waited() - self._waited) / (runner.step - self._step)
        numbers = [0.0] * (2 * data.size)
        numbers[data.rank], numbers[data.size + data.rank] = seconds + loading, weight
        return numbers

    def on_sums(self, sums: list[float]) -> None:
        self._step, self._waited = self._runner.step, self._seconds_waited()
        seconds, weights = np.reshape(sums, (2, -1))
        self._excess.append(excess_seconds(seconds, weights))
        # Among more ranks, one is more likely to be slow several times by chance.
        if len(self._excess) < min(_READINGS, 4 + math.log2(len(seconds))):
            return
        excess, ranks = np.array(self._excess), self._runner.world.data.members
        self.slow_ranks = [
            {
                "rank": ranks[number],
                "node": self._nodes[ranks[number]],
                "seconds": round(float(np.median(excess[:, number])), 4),
            }
            for number in np.flatnonzero((excess > 0).mean(axis=0) >= _STEADY).tolist()
        ]


def excess_seconds(seconds: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """By how much each rank was slower than the median one, or 0 if that is within the noise.

    A rank that had more samples or tokens may take longer in proportion.
    """
    if not (has_work := weights > 0).any():
        has_work, weights = ~has_work, np.ones_like(weights)
    # The lower median, so that the slower of two ranks is compared with the faster.
    usual, weight = (np.quantile(x[has_work], 0.5, method="lower") for x in (seconds, weights))
    expected = usual * np.maximum(1, weights / weight)
    is_slow = seconds > np.maximum(_SLOWER * expected, expected + _AT_LEAST_SECONDS)
    return np.where(is_slow, seconds - expected, 0.0)
