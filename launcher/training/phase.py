from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn
from torch.optim import Optimizer

from launcher.precision import LossScaler


@dataclass(frozen=True)
class Phase:
    """What one update trains: some parameters, by a loss, with their optimizers.

    A recipe's `loss` is one phase, over all the parameters that are not frozen.
    """

    parameters: Sequence[str]
    loss: Callable[[nn.Module, Any], Any]
    optimizers: Sequence[Optimizer]
    scaler: LossScaler | None
    lr_scales: Sequence[float]  # of the recipe's groups

    @property
    def loss_scale(self) -> float:
        return self.scaler.scale if self.scaler else 1.0

    @property
    def groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self.optimizers for group in optimizer.param_groups]
