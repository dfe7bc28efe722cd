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


class StepResult:
    """The result of one step. `updates` has those of the phases that were due, by name."""

    def __init__(self, updates: dict[str, UpdateResult]) -> None:
        self.updates = updates
        self.updated = [name for name, update in updates.items() if not update.skipped]
        self.skipped = bool(updates) and not self.updated
        self.norms: dict[str, float] = {}  # under `train.log_norms`, if the step is logged
