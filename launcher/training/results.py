"""What `TrainStep` returns, for the trainer, the checks and the metrics."""

from typing import NamedTuple

from launcher.training.metrics.accumulator import MetricAccumulator


class UpdateResult(NamedTuple):
    """The result of one phase's update."""

    metrics: MetricAccumulator  # this rank's part of the means that the recipe has returned
    grad_norm: float  # global, unscaled, before clipping
    lr: float
    loss_scale: float
    skipped: bool  # for a gradient that is not finite, or a batch of weight 0


class StepResult(NamedTuple):
    """The result of one step."""

    updates: dict[str, UpdateResult]  # of the phases that were due, by name

    @property
    def skipped(self) -> bool:
        """Whether an update was due, and none was made."""
        return bool(self.updates) and all(update.skipped for update in self.updates.values())
