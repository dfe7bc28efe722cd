"""Reduce a training step's means over the ranks, once."""

from collections import defaultdict
from typing import Any

from launcher.optim.phase import Phase
from launcher.running import context
from launcher.training.metrics.accumulator import MetricAccumulator
from launcher.training.metrics.stragglers import StragglerDetector
from launcher.training.runner import ModelRunner


class MetricReducer:
    """Serves `TrainStep`, which asks before the optimizer steps, and the `Reporter`, after it.

    With `is_early`, a logged step's all-reduce comes at the first of those, so that no collective
    lies between a new weight and its row of metrics.
    """

    def __init__(
        self, runner: ModelRunner, stragglers: StragglerDetector | None, is_early: bool
    ) -> None:
        self._runner, self._stragglers, self._is_early = runner, stragglers, is_early
        self._names: dict[str, list[str]] = defaultdict(list)  # of each phase's means

    @property
    def slow_ranks(self) -> list[dict[str, Any]]:
        return self._stragglers.slow_ranks if self._stragglers else []

    def before_optimizer(self, phase: Phase, metrics: MetricAccumulator) -> None:
        runner = self._runner
        if self._is_early and runner.settings.train.logs_at(runner.step, context.total_steps or 0):
            self.means(phase.name, metrics)

    def means(self, phase: str, metrics: MetricAccumulator) -> dict[str, float]:
        """All ranks must make the first call for these `metrics`."""
        if metrics.reduced is None:
            rider = self._stragglers if self._stragglers and self._stragglers.is_due() else None
            metrics.reduced = metrics.across(self._runner.world.data, self._names[phase], rider)
        return metrics.reduced
