"""`Phase`: everything that one optimizer update needs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch import nn
from torch.optim import Optimizer

from launcher.optim.steppers import Stepper
from launcher.precision import LossScaler
from launcher.strategies.proxy_optimizer import ProxyOptimizer


@dataclass(frozen=True)
class Phase:
    """A loss, the parameters that it trains, and their optimizers and loss scaler.

    `TrainStep` makes one update for each phase that is due, such as a GAN's generator and
    discriminator. A recipe without `@phase` has one unnamed phase over all trainable parameters.
    """

    name: str
    every: int
    parameters: Sequence[str]
    others: frozenset[str]  # the parameters that only other phases train
    loss: Callable[[nn.Module, Any], Any]
    steppers: Sequence[Stepper]
    scaler: LossScaler | None
    proxy: ProxyOptimizer | None  # None if the strategy steps the run's only optimizer itself
    compiled: Callable[[nn.Module, Any], Any] | None = None  # replaces `loss` under `train.compile`

    @property
    def optimizers(self) -> list[Optimizer]:
        return [stepper.optimizer for stepper in self.steppers]

    @cached_property
    def may_draw(self) -> bool:
        """Whether an optimizer may use random numbers, which none of torch's own does."""
        return not all(type(each).__module__.startswith("torch.") for each in self.optimizers)

    @property
    def loss_scale(self) -> float:
        return self.scaler.scale if self.scaler else 1.0

    @property
    def lr(self) -> float:
        return float(self.steppers[0].optimizer.param_groups[0]["lr"])

    def step(self) -> None:
        for stepper in self.steppers:
            stepper.step()
