"""The forward and backward passes of one update, which leave its gradient with the strategy."""

from dataclasses import dataclass

from launcher.data.sources import MicroBatch
from launcher.model.buffers import BufferSnapshot
from launcher.optim.phase import Phase
from launcher.training.exact_means import Denominators, Loss
from launcher.training.framework import FrameworkRecipe
from launcher.training.gather import GatherCache
from launcher.training.metrics.accumulator import MetricAccumulator
from launcher.training.metrics.flops import FlopsCounter
from launcher.training.runner import ModelRunner
from launcher.training.sync import GlobalBatchInfo


@dataclass
class Accumulation:
    """Usually one for each micro-batch. A loss that needs the whole batch may take more rounds."""

    runner: ModelRunner
    phase: Phase
    micros: list[MicroBatch]  # with the fillers, and with one more if the engine is to warm up
    batch_info: GlobalBatchInfo
    buffers: BufferSnapshot  # from before the update
    denominators: Denominators | None
    meter: FlopsCounter

    def __post_init__(self) -> None:
        inspector = self.runner.inspector
        # A buffer may be registered by a first pass, unless that of an earlier phase has done it.
        self._owns_new_buffers = (
            inspector.runs_full_checks and not self.runner.buffers.has_unsynced_changes()
        )
        # Later, it is known which attributes change.
        is_new = inspector.is_new(self.phase.name) and self.batch_info.is_split(
            self.runner.world.data
        )
        self._restore_state = inspector.state.snapshot(everything=is_new)

    def take_back(self) -> None:
        """Undo what the passes so far have done to the buffers and to the recipe."""
        runner = self.runner
        if not runner.strategy.capabilities.lets_ranks_drift:  # settling would average the ranks
            runner.strategy.settle()
        if self._owns_new_buffers:
            runner.buffers.forget_new()
        runner.buffers.restore(self.buffers)
        self._restore_state()
        if isinstance(runner.recipe, FrameworkRecipe):
            runner.recipe.forget_passes()

    def count_items(self, *, after_failure: bool = False) -> None:
        """Find the denominators of the whole batch, in a round without gradients."""
        denominators = self.denominators
        assert denominators
        for micro in self.micros[: self.batch_info.passes]:
            counting = denominators.counting(self.phase.loss, micro)
            self.runner.collect(self.phase, counting, self._rows(), micro)
        denominators.learn(after_failure=after_failure)
        self.take_back()

    def accumulate(self, *, gathers: bool, warms_up: bool) -> MetricAccumulator:
        """Raises `NeedsCollecting` if the loss calls `gather`, and `gathers` has not said so."""
        runner, phase, rows = self.runner, self.phase, self._rows()
        if gathers and len(self.micros) > 1:
            rows.collect(self.micros, lambda micro: runner.collect(phase, self._loss, rows, micro))
            self.take_back()
        if self.denominators and self.denominators.needs_counting(self.batch_info.passes):
            self.count_items()
        if warms_up:
            with runner.inspector.leaving_no_writes():
                runner.accumulate(
                    phase, self._loss, self.micros[-1], self.batch_info, rows, last=True
                )
            runner.strategy.optimizer.zero_grad()  # DDP rounds differently into one that exists
            self._restore_state()
        means = self._round(rows)
        if rows.needs_second_round(runner.strategy.precision.compute_dtype):
            runner.strategy.discard_gradients()
            self.take_back()
            self._round(rows)
        return means

    @property
    def _loss(self) -> Loss:
        return self.phase.compiled or self.phase.loss

    def _rows(self) -> GatherCache:
        is_one_pass = len(self.micros) == 1
        return GatherCache(self.runner.world.data, self.batch_info.samples, is_one_pass)

    def _round(self, rows: GatherCache) -> MetricAccumulator:
        runner, batch_info, means = self.runner, self.batch_info, MetricAccumulator()
        for number, micro in enumerate(self.micros[: batch_info.passes], start=1):
            loss = (
                self.denominators.rescaling(self._loss, micro) if self.denominators else self._loss
            )
            with self.meter.around_pass(micro.weight):
                last = number == batch_info.passes
                means.add(
                    runner.accumulate(self.phase, loss, micro, batch_info, rows, last=last), micro
                )
        return means
