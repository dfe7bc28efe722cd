"""One update: scaled backward, reduce, unscale, global norm, clip, optimizer, scheduler."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch.optim import Optimizer

from launcher.data.sources import MicroBatch
from launcher.runs.settings import TrainSettings
from launcher.training.control import Agreement, fillers
from launcher.training.learner import Learner
from launcher.training.means import Means
from launcher.training.optimizer import FUSABLE


class Outcome(NamedTuple):
    means: Means
    grad_norm: float  # global, unscaled, before clipping
    lr: float
    loss_scale: float
    skipped: bool


class Update:
    def __init__(
        self, learner: Learner, settings: TrainSettings, advance_schedule: Callable[[], None]
    ) -> None:
        self.learner = learner
        self.settings = settings
        self.advance_schedule = advance_schedule
        self.scaler = learner.strategy.precision.scaler
        self._rehearsals = int(learner.strategy.rehearses)

    @property
    def scale(self) -> float:
        return self.scaler.scale if self.scaler else 1.0

    def __call__(self, mine: list[MicroBatch], agreed: Agreement) -> Outcome:
        learner, strategy, world = self.learner, self.learner.strategy, self.learner.world
        scale, lr, means = self.scale, float(strategy.optimizer.param_groups[0]["lr"]), Means()
        if not agreed.weight:  # nothing to learn from, and no reason to lower the scale
            return Outcome(means, math.nan, lr, scale, skipped=True)

        buffers = learner.buffers.snapshot()
        padding = fillers(world, mine, agreed, extra=self._rehearsals)
        if self._rehearsals:
            self._rehearsals = 0
            learner.accumulate(padding.pop(), 0.0, last=True)
            strategy.optimizer.zero_grad()  # DDP rounds differently into a gradient that exists
        for slot, micro in enumerate([*mine, *padding], start=1):
            # The batch's loss is the sum of weight * mean over the sum of the weights. Engines
            # average over ranks, which the world's size undoes.
            factor = micro.weight / agreed.weight * world.size * scale
            means.add(learner.accumulate(micro, factor, last=slot == agreed.slots), micro.weight)

        clip = Clipper(scale, self.settings.clip_norm, self.settings.clip_value)
        norm = strategy.step(clip) / scale  # the step's one read of the device
        learner.hardware.mark_step()

        skipped = not math.isfinite(norm)
        if skipped:
            learner.buffers.restore(buffers)
        else:
            learner.buffers.share(world, agreed.busiest)
            self.advance_schedule()
        if self.scaler:
            self.scaler.update(skipped)
        return Outcome(means, norm, lr, scale, skipped)


@dataclass(frozen=True)
class Clipper:
    """Runs on whatever shards of the gradient an optimizer is about to step with."""

    scale: float
    max_norm: float | None
    max_value: float | None

    def __call__(self, optimizer: Optimizer, scaled_norm: float) -> None:
        divisor = self.scale
        if self.max_norm is not None:
            divisor *= max(1.0, (scaled_norm / self.scale + 1e-6) / self.max_norm)

        if self.max_value is None and _is_fused_adam(optimizer):
            # It divides as it reads the gradient, which saves a pass over memory.
            optimizer.grad_scale = torch.scalar_tensor(divisor)  # type: ignore[attr-defined]
            return
        grads = [p.grad for g in optimizer.param_groups for p in g["params"] if p.grad is not None]
        if grads and divisor != 1.0:
            _divide(grads, divisor)
        if grads and self.max_value is not None:
            torch._foreach_clamp_min_(grads, -self.max_value)
            torch._foreach_clamp_max_(grads, self.max_value)


def _is_fused_adam(optimizer: Optimizer) -> bool:
    return type(optimizer) in FUSABLE and all(group["fused"] for group in optimizer.param_groups)


def _divide(gradients: list[torch.Tensor], divisor: float) -> None:
    if gradients[0].dtype == torch.float32:
        torch._foreach_mul_(gradients, 1 / divisor)
    else:  # on the CPU, the foreach kernel would round the factor to half precision first
        for gradient in gradients:
            gradient.mul_(1 / divisor)
