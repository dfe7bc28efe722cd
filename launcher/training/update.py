"""One update: scaled backward, reduce, unscale, global norm, clip, optimizer."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from torch.optim import Optimizer

from launcher.base.errors import Failure
from launcher.data.sources import MicroBatch
from launcher.model.buffers import Snapshot
from launcher.optim.clipping import Clipper
from launcher.optim.phase import Phase
from launcher.running import context
from launcher.runs.settings import TrainSettings
from launcher.training.accumulation import Passes
from launcher.training.checkpointing.emergency import Rescue
from launcher.training.exact_means import Denominators
from launcher.training.gather import NeedsCollecting
from launcher.training.metrics.accumulator import Means
from launcher.training.metrics.flops import Meter
from launcher.training.runner import Learner
from launcher.training.split_check import SplitCheck
from launcher.training.stagnation import WATCHED_UPDATES, Stagnation
from launcher.training.sync import Agreement, fillers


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
    split_check: SplitCheck | None = None

    def __post_init__(self) -> None:
        self._needs_warmup = self.learner.strategy.needs_warmup_pass
        self._meter = Meter(self.learner)
        self._stagnation = Stagnation(self.learner, self.phase)
        self._gathers = False  # whether the loss has been seen to need the whole batch's rows
        self._count = 0  # of its updates in this process that were not skipped
        self._may_be_vetoed = False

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
        denominators = self._denominators(agreed)
        passes = Passes(learner, phase, micros, agreed, buffers, denominators, self._meter)
        means, norm = self._attempt(passes)
        if denominators and not math.isfinite(norm) and denominators.has_failed():
            passes.take_back()
            passes.count_items(after_failure=True)
            means, norm = self._attempt(passes)
        self.rescue.disarm()

        skipped = not math.isfinite(norm)
        if skipped:
            learner.buffers.restore(buffers)
        else:
            learner.buffers.share(learner.world.data, agreed.busiest)
            self._count += 1
        if phase.scaler:
            phase.scaler.update(skipped)
        is_last = learner.recipe.step == context.total_steps
        if is_last or (learner.inspector.is_thorough and self._count >= WATCHED_UPDATES):
            self._stagnation.conclude()
        flops = self._meter.flops_per_item * agreed.weight / learner.world.data.size
        return Outcome(means, norm / scale, lr, scale, skipped, flops)

    def _denominators(self, agreed: Agreement) -> Denominators | None:
        """What makes torch's classification losses means over the whole batch, if it is split."""
        learner, check = self.learner, self.split_check
        if check is None or not agreed.is_split(learner.world.data):
            return None
        known = check.before_update(self.phase)
        is_on = known.is_on and not (self._gathers or agreed.counts)
        return Denominators(known, learner.world.data, agreed.weight) if is_on else None

    def _attempt(self, passes: Passes) -> tuple[Means, float]:
        """Run the passes, and step unless the gradient's norm, which is returned, is not finite."""
        learner, phase, strategy = self.learner, self.phase, self.learner.strategy
        try:
            means = self._accumulate(passes)
        except NeedsCollecting:
            self._gathers, passes.denominators = True, None
            passes.take_back()
            means = self._accumulate(passes)
        learner.check_still_frozen()

        doubt = passes.denominators.doubt() if passes.denominators else None
        self._may_be_vetoed = doubt is not None
        if doubt is not None:
            strategy.envelope.veto_if(doubt)
        if phase.relay:
            phase.relay.on_step = phase.step
        if phase.may_draw:  # every rank must draw the same
            learner.reseed(learner.recipe.step, phase.name, "optimizer")
        norm = strategy.step(self._clip)  # the step's one read of the device
        strategy.envelope.send()  # if the strategy has not
        learner.hardware.mark_step()
        return means, norm

    def _accumulate(self, passes: Passes) -> Means:
        means = passes.accumulate(gathers=self._gathers, warms_up=self._needs_warmup)
        self._needs_warmup = False
        return means

    def _clip(self, optimizer: Optimizer, scaled_norm: float) -> None:
        if self._may_be_vetoed:
            self._check_veto_was_heard()
        self.rescue.disarm()  # the weights are about to change
        if self.learner.inspector.is_thorough:
            self._stagnation.before_optimizer(scaled_norm)
        limits = self.settings.clip_norm, self.settings.clip_value
        Clipper(self.phase.loss_scale, *limits)(optimizer, scaled_norm)

    def _check_veto_was_heard(self) -> None:
        envelope = self.learner.strategy.envelope
        envelope.send()
        if envelope.is_vetoed:
            raise Failure(
                "a classification loss has begun to ignore targets, and this strategy cannot run "
                "the step again: its grad_norm() does not use its envelope.\nHave "
                "the recipe's weight() count the targets."
            )
