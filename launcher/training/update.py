"""One update: scaled backward, reduce, unscale, global norm, clip, optimizer."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from torch.optim import Optimizer

from launcher.base.errors import Failure
from launcher.data.sources import MicroBatch
from launcher.model.buffers import BufferSnapshot
from launcher.optim.clipping import Clipper
from launcher.optim.phase import Phase
from launcher.running import context
from launcher.runs.settings import TrainSettings
from launcher.training.accumulation import Accumulation
from launcher.training.checkpointing.emergency import EmergencyCheckpoint
from launcher.training.exact_means import Denominators
from launcher.training.gather import GatherCacheMiss
from launcher.training.metrics.accumulator import MetricAccumulator
from launcher.training.metrics.flops import FlopsCounter
from launcher.training.runner import ModelRunner
from launcher.training.split_check import SplitCheck
from launcher.training.stagnation import WATCHED_UPDATES, StagnationCheck
from launcher.training.sync import GlobalBatchInfo, filler_micro_batches


class UpdateResult(NamedTuple):
    """What one update came to."""

    means: MetricAccumulator
    grad_norm: float  # global, unscaled, before clipping
    lr: float
    loss_scale: float
    skipped: bool
    flops: float = 0.0  # for each rank, on average, if they are counted


@dataclass
class Update:
    """Trains one phase on one global batch, as plain PyTorch would on the undivided batch."""

    runner: ModelRunner
    phase: Phase
    settings: TrainSettings
    emergency: EmergencyCheckpoint
    split_check: SplitCheck | None = None

    def __post_init__(self) -> None:
        self._needs_warmup = self.runner.strategy.needs_warmup_pass
        self._meter = FlopsCounter(self.runner)
        self._stagnation = StagnationCheck(self.runner, self.phase)
        self._gathers = False  # whether the loss has been seen to need the whole batch's rows
        self._count = 0  # of its updates in this process that were not skipped
        self._may_be_vetoed = False

    def __call__(
        self, mine: list[MicroBatch], batch_info: GlobalBatchInfo, buffers: BufferSnapshot
    ) -> UpdateResult:
        """`buffers` is a snapshot of the buffers as they are now."""
        runner, phase = self.runner, self.phase
        scale, lr = phase.loss_scale, phase.lr
        if not batch_info.weight:  # nothing to learn from, and no reason to lower the scale
            return UpdateResult(MetricAccumulator(), math.nan, lr, scale, skipped=True)

        micros = [
            *mine,
            *filler_micro_batches(runner.world, mine, batch_info, extra=self._needs_warmup),
        ]
        if runner.needs_proof:
            with runner.inspector.evaluating(is_saved=False):
                runner.prove(phase.loss, micros[0])
        denominators = self._denominators(batch_info)
        passes = Accumulation(runner, phase, micros, batch_info, buffers, denominators, self._meter)
        means, norm = self._attempt(passes)
        if denominators and not math.isfinite(norm) and denominators.has_failed():
            passes.take_back()
            passes.count_items(after_failure=True)
            means, norm = self._attempt(passes)
        self.emergency.disarm()

        skipped = not math.isfinite(norm)
        if skipped:
            runner.buffers.restore(buffers)
        else:
            runner.buffers.share(runner.world.data, batch_info.source_rank)
            self._count += 1
        if phase.scaler:
            phase.scaler.update(skipped)
        is_last = runner.recipe.step == context.total_steps
        if is_last or (runner.inspector.runs_full_checks and self._count >= WATCHED_UPDATES):
            self._stagnation.conclude()
        flops = self._meter.flops_per_item * batch_info.weight / runner.world.data.size
        return UpdateResult(means, norm / scale, lr, scale, skipped, flops)

    def _denominators(self, batch_info: GlobalBatchInfo) -> Denominators | None:
        """What makes torch's classification losses means over the whole batch, if it is split."""
        runner, check = self.runner, self.split_check
        if check is None or not batch_info.is_split(runner.world.data):
            return None
        known = check.before_update(self.phase)
        is_on = known.is_on and not (self._gathers or batch_info.counts)
        return Denominators(known, runner.world.data, batch_info.weight) if is_on else None

    def _attempt(self, passes: Accumulation) -> tuple[MetricAccumulator, float]:
        """Run the passes, and step unless the gradient's norm, which is returned, is not finite."""
        runner, phase, strategy = self.runner, self.phase, self.runner.strategy
        try:
            means = self._accumulate(passes)
        except GatherCacheMiss:
            self._gathers, passes.denominators = True, None
            passes.take_back()
            means = self._accumulate(passes)
        runner.check_still_frozen()

        doubt = passes.denominators.doubt() if passes.denominators else None
        self._may_be_vetoed = doubt is not None
        if doubt is not None:
            strategy.coalesced.veto_if(doubt)
        if phase.proxy:
            phase.proxy.on_step = phase.step
        if phase.may_draw:  # every rank must draw the same
            runner.reseed(runner.recipe.step, phase.name, "optimizer")
        norm = strategy.step(self._clip)  # the step's one read of the device
        strategy.coalesced.send()  # if the strategy has not
        runner.hardware.mark_step()
        return means, norm

    def _accumulate(self, passes: Accumulation) -> MetricAccumulator:
        means = passes.accumulate(gathers=self._gathers, warms_up=self._needs_warmup)
        self._needs_warmup = False
        return means

    def _clip(self, optimizer: Optimizer, scaled_norm: float) -> None:
        if self._may_be_vetoed:
            self._check_veto_was_heard()
        self.emergency.disarm()  # the weights are about to change
        if self.runner.inspector.runs_full_checks:
            self._stagnation.before_optimizer(scaled_norm)
        limits = self.settings.clip_norm, self.settings.clip_value
        Clipper(self.phase.loss_scale, *limits)(optimizer, scaled_norm)

    def _check_veto_was_heard(self) -> None:
        coalesced = self.runner.strategy.coalesced
        coalesced.send()
        if coalesced.is_vetoed:
            raise Failure(
                "a classification loss has begun to ignore targets, and this strategy cannot run "
                "the step again: its grad_norm() does not use its envelope.\nHave "
                "the recipe's weight() count the targets."
            )
