"""One training step: loss scaling, backward, gradient norm, clipping and the optimizer step.

The result is that of plain PyTorch on the undivided global batch. Each engine's own loss scale is
pinned to 1 and its clipping is off, so this file is the only place where either is applied.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial

from torch.optim import Optimizer

from launcher.data.sources import MicroBatch
from launcher.optim.clipping import divide_gradients
from launcher.optim.ema import MovingAverage
from launcher.optim.lr_scheduler import LRScheduler
from launcher.optim.phase import Phase
from launcher.training.accumulation import PassPlanner
from launcher.training.checks import StepChecks
from launcher.training.metrics.accumulator import MetricAccumulator
from launcher.training.metrics.norms import BlockNorms
from launcher.training.recovery import Recovery
from launcher.training.results import StepResult, UpdateResult
from launcher.training.runner import ModelRunner, TrainingPass
from launcher.training.sync import GlobalBatchInfo


@dataclass
class TrainStep:
    """Takes the model from one step to the next, given this rank's micro-batches.

    A step makes one update for each `Phase` that is due. Most recipes have one phase. After a
    `@rollout(updates=N)` it makes N such rounds, and its result is that of the last.
    """

    runner: ModelRunner
    phases: Sequence[Phase]
    schedulers: Sequence[LRScheduler]
    ema: MovingAverage | None
    recipe_after_step: Callable[[], None]  # the recipe's `@after_step` methods
    reduce_metrics: Callable[[Phase, MetricAccumulator], None]  # if the step is to be logged
    planner: PassPlanner
    recovery: Recovery
    checks: StepChecks
    norms: BlockNorms | None = None

    def __call__(self, micro_batches: list[MicroBatch], batch_info: GlobalBatchInfo) -> StepResult:
        due = [phase for phase in self.phases if self.runner.step % phase.every == 0]
        self.checks.before_step(due)
        buffers_before = self.recovery.begin_step()
        result = self._round(0, due, micro_batches, batch_info)
        for number in range(1, self.runner.updates_per_step):
            later = self._round(number, due, micro_batches, batch_info)
            result = result if later.skipped and not result.skipped else later
        self.recovery.disarm()  # the step can no longer be undone, even if no update was made
        self.checks.after_updates(result, batch_info, buffers_before)
        if not result.skipped:
            self.recipe_after_step()
            if self.ema:
                self.ema.update(self.runner.step)
            for scheduler in self.schedulers:
                scheduler.step()
        if self.norms:
            result.norms = self.norms.finish(due, result)
        self.checks.after_step()
        return result

    def _round(
        self, number: int, due: list[Phase], micros: list[MicroBatch], batch_info: GlobalBatchInfo
    ) -> StepResult:
        self.runner.update = number
        return StepResult({phase.name: self._update(phase, micros, batch_info) for phase in due})

    def _update(
        self, phase: Phase, micro_batches: list[MicroBatch], batch_info: GlobalBatchInfo
    ) -> UpdateResult:
        lr, loss_scale = phase.lr, phase.loss_scale
        if not batch_info.weight:  # nothing to learn from, and no reason to lower the loss scale
            return UpdateResult(MetricAccumulator(), math.nan, lr, loss_scale, skipped=True)

        transaction = self.recovery.begin_update(phase, batch_info)  # to roll the buffers back
        accumulation = self.planner.plan(phase, micro_batches, batch_info, transaction)
        # This runs once. It repeats only when `ignore_index` or class weights first give the
        # micro-batches different numbers of targets, which exact_means.py must then count.
        while True:
            metrics = accumulation.run(partial(self._accumulate, phase, batch_info))
            # These two communicate now, so that a rank can finish the step if it loses the others.
            transaction.share_buffers()
            self.reduce_metrics(phase, metrics)
            # The strategy finds the global norm, and calls `_clip` and steps only if it is finite.
            # That takes the step's one all-reduce of ours, and its one wait for the device.
            scaled_norm = self.runner.step_optimizer(phase, partial(self._clip, phase))
            if math.isfinite(scaled_norm) or not accumulation.prepare_retry():
                break

        skipped = not math.isfinite(scaled_norm)
        transaction.finish(skipped)
        if phase.scaler:  # fp16 lowers the scale after an overflow, and raises it after a calm run
            phase.scaler.update(skipped)
        return UpdateResult(metrics, scaled_norm / loss_scale, lr, loss_scale, skipped)

    def _accumulate(
        self, phase: Phase, batch_info: GlobalBatchInfo, passes: Iterable[TrainingPass]
    ) -> MetricAccumulator:
        """Add up the scaled gradient of the global batch's loss, sum(weight * loss) / sum(weight).

        The last backward pass reduces it over the ranks. Engines take the mean, not the sum, which
        the factor `data_ranks` undoes.
        """
        runner, metrics = self.runner, MetricAccumulator()
        data_ranks = runner.world.data.size
        for each in passes:
            factor = each.micro.weight / batch_info.weight * data_ranks * phase.loss_scale
            with runner.training_pass(each):
                loss, loss_metrics = runner.forward(each)
                runner.backward(loss if factor == 1 else loss * factor, each)
            metrics.add(loss_metrics, each.micro)
        return metrics

    def _clip(self, phase: Phase, optimizer: Optimizer, scaled_norm: float) -> None:
        """Unscale and clip by one division, on the gradient shards that `optimizer` holds."""
        self.recovery.disarm()  # the weights are about to change
        self.checks.before_optimizer(phase, scaled_norm)
        if self.norms:
            self.norms.add_gradients(phase)
        settings, divisor = self.runner.settings.train, phase.loss_scale
        if settings.clip_norm is not None:  # as in torch's `clip_grad_norm_`
            divisor *= max(1.0, (scaled_norm / phase.loss_scale + 1e-6) / settings.clip_norm)
        divide_gradients(optimizer, divisor, settings.clip_value)
