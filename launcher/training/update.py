"""One update: scaled backward, reduce, unscale, global norm, clip, optimizer."""

import math
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from torch.optim import Optimizer

from launcher.data.sources import MicroBatch
from launcher.model.buffers import Snapshot
from launcher.runs.settings import TrainSettings
from launcher.training.clipping import Clipper
from launcher.training.control import Agreement, fillers
from launcher.training.learner import Learner
from launcher.training.means import Means
from launcher.training.meter import Meter
from launcher.training.phase import Phase
from launcher.training.rescue import Rescue
from launcher.training.rows import NeedsCollecting, Rows


class Outcome(NamedTuple):
    """What one update came to."""

    means: Means
    grad_norm: float  # global, unscaled, before clipping
    lr: float
    loss_scale: float
    skipped: bool
    flops: float = 0.0  # for each rank, on average, if they are counted


@dataclass
class Update:
    """Trains one phase on one global batch, as plain PyTorch would on the undivided batch."""

    learner: Learner
    phase: Phase
    settings: TrainSettings
    rescue: Rescue

    def __post_init__(self) -> None:
        self._needs_warmup = self.learner.strategy.needs_warmup_pass
        self._meter = Meter(self.learner)
        self._gathers = False  # whether the loss has been seen to need the whole batch's rows

    def __call__(self, mine: list[MicroBatch], agreed: Agreement, buffers: Snapshot) -> Outcome:
        """`buffers` is a snapshot of the buffers as they are now."""
        learner, phase = self.learner, self.phase
        scale, lr = phase.loss_scale, phase.lr
        if not agreed.weight:  # nothing to learn from, and no reason to lower the scale
            return Outcome(Means(), math.nan, lr, scale, skipped=True)

        micros = [*mine, *fillers(learner.world, mine, agreed, extra=self._needs_warmup)]
        if learner.needs_proof:
            with learner.inspector.evaluating(is_saved=False):
                learner.prove(phase.loss, micros[0])
        try:
            means = self._accumulate(micros, agreed, buffers)
        except NeedsCollecting:
            self._gathers = True
            learner.strategy.settle()
            learner.buffers.restore(buffers)
            means = self._accumulate(micros, agreed, buffers)
        learner.check_still_frozen()

        if phase.relay:
            phase.relay.on_step = phase.step
        if phase.may_draw:  # every rank must draw the same
            learner.reseed(learner.recipe.step, phase.name, "optimizer")
        norm = learner.strategy.step(self._clip) / scale  # the step's one read of the device
        self.rescue.disarm()
        learner.strategy.envelope.send()  # if the strategy has not
        learner.hardware.mark_step()

        skipped = not math.isfinite(norm)
        if skipped:
            learner.buffers.restore(buffers)
        else:
            learner.buffers.share(learner.world.data, agreed.busiest)
        if phase.scaler:
            phase.scaler.update(skipped)
        flops = self._meter.flops_per_item * agreed.weight / learner.world.data.size
        return Outcome(means, norm, lr, scale, skipped, flops)

    def _accumulate(self, micros: list[MicroBatch], agreed: Agreement, buffers: Snapshot) -> Means:
        """Leave the batch's gradient with the strategy. One extra micro-batch is to warm up."""
        learner, phase = self.learner, self.phase
        rows = Rows(learner.world.data, agreed.samples, is_one_pass=len(micros) == 1)
        if self._gathers and len(micros) > 1:
            rows.collect(micros, partial(learner.collect, phase, rows))
            learner.strategy.settle()
            learner.buffers.restore(buffers)
        if self._needs_warmup:
            with learner.inspector.leaving_no_writes():
                learner.accumulate(phase, micros[-1], agreed, rows, last=True)
            learner.strategy.optimizer.zero_grad()  # DDP rounds differently into one that exists
            self._needs_warmup = False
        means = self._passes(micros, agreed, rows)
        if rows.needs_second_round(learner.strategy.precision.compute_dtype):
            learner.strategy.discard_gradients()
            learner.buffers.restore(buffers)
            self._passes(micros, agreed, rows)
        return means

    def _passes(self, micros: list[MicroBatch], agreed: Agreement, rows: Rows) -> Means:
        means = Means()
        for number, micro in enumerate(micros[: agreed.passes], start=1):
            last = number == agreed.passes
            with self._meter.around_pass(micro.weight):
                means.add(self.learner.accumulate(self.phase, micro, agreed, rows, last), micro)
        return means

    def _clip(self, optimizer: Optimizer, scaled_norm: float) -> None:
        self.rescue.disarm()  # the weights are about to change
        limits = self.settings.clip_norm, self.settings.clip_value
        Clipper(self.phase.loss_scale, *limits)(optimizer, scaled_norm)
