"""One update: scaled backward, reduce, unscale, global norm, clip, optimizer, scheduler."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch.optim import Optimizer

from launcher.data.sources import MicroBatch
from launcher.runs.settings import TrainSettings
from launcher.training.clipping import Clipper
from launcher.training.control import Agreement, fillers
from launcher.training.learner import Learner
from launcher.training.means import Means
from launcher.training.phase import Phase
from launcher.training.rescue import Rescue


class Outcome(NamedTuple):
    """What one update came to."""

    means: Means
    grad_norm: float  # global, unscaled, before clipping
    lr: float
    loss_scale: float
    skipped: bool


@dataclass
class Update:
    """Trains one phase on one global batch, as plain PyTorch would on the undivided batch."""

    learner: Learner
    phase: Phase
    schedules: Sequence[Callable[[], None]]  # each moves an optimizer's rates on by one update
    settings: TrainSettings
    rescue: Rescue

    def __post_init__(self) -> None:
        self._needs_warmup = self.learner.strategy.needs_warmup_pass

    def __call__(self, mine: list[MicroBatch], agreed: Agreement) -> Outcome:
        learner, phase, data = self.learner, self.phase, self.learner.world.data
        scale, lr, means = phase.loss_scale, float(phase.groups[0]["lr"]), Means()
        if not agreed.weight:  # nothing to learn from, and no reason to lower the scale
            return Outcome(means, math.nan, lr, scale, skipped=True)

        self.rescue.arm(buffers := learner.buffers.snapshot())
        padding = fillers(learner.world, mine, agreed, extra=self._needs_warmup)
        if self._needs_warmup:
            self._warm_up(padding.pop())
        for number, micro in enumerate([*mine, *padding], start=1):
            # The batch's loss is the sum of weight * mean over the sum of the weights. Engines
            # average over the data axis, which its size undoes.
            factor = micro.weight / agreed.weight * data.size * scale
            last = number == agreed.passes
            means.add(learner.accumulate(phase, micro, factor, last), micro.weight)
        learner.check_still_frozen()

        norm = learner.strategy.step(self._clip) / scale  # the step's one read of the device
        self.rescue.disarm()
        learner.hardware.mark_step()

        skipped = not math.isfinite(norm)
        if skipped:
            learner.buffers.restore(buffers)
        else:
            learner.buffers.share(data, agreed.busiest)
            for advance in self.schedules:
                advance()
        if phase.scaler:
            phase.scaler.update(skipped)
        learner.inspector.after_step(learner.recipe.step, skipped, buffers, agreed.busiest)
        return Outcome(means, norm, lr, scale, skipped)

    def _clip(self, optimizer: Optimizer, scaled_norm: float) -> None:
        self.rescue.disarm()  # the weights are about to change
        limits = self.settings.clip_norm, self.settings.clip_value
        Clipper(self.phase.loss_scale, *limits)(optimizer, scaled_norm)

    def _warm_up(self, filler: MicroBatch) -> None:
        self._needs_warmup = False
        with self.learner.inspector.leaving_no_writes():
            self.learner.accumulate(self.phase, filler, 0.0, last=True)
        for optimizer in self.phase.optimizers:
            optimizer.zero_grad()  # DDP rounds differently into a gradient that exists
