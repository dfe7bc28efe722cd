"""The forward and backward passes of one update, which leave its gradient with the strategy."""

from dataclasses import dataclass

from launcher.data.sources import MicroBatch
from launcher.model.buffers import Snapshot
from launcher.optim.phase import Phase
from launcher.training.exact_means import Denominators, Loss
from launcher.training.framework import Guest
from launcher.training.gather import Rows
from launcher.training.metrics.accumulator import Means
from launcher.training.metrics.flops import Meter
from launcher.training.runner import Learner
from launcher.training.sync import Agreement


@dataclass
class Passes:
    """Usually one for each micro-batch. A loss that needs the whole batch may take more rounds."""

    learner: Learner
    phase: Phase
    micros: list[MicroBatch]  # with the fillers, and with one more if the engine is to warm up
    agreed: Agreement
    buffers: Snapshot  # from before the update
    denominators: Denominators | None
    meter: Meter

    def __post_init__(self) -> None:
        inspector = self.learner.inspector
        # A buffer may be registered by a first pass, unless that of an earlier phase has done it.
        self._owns_new_buffers = inspector.is_thorough and not self.learner.buffers.has_news()
        # Later, it is known which attributes change.
        is_new = inspector.is_new(self.phase.name) and self.agreed.is_split(self.learner.world.data)
        self._restore_state = inspector.state.snapshot(everything=is_new)

    def take_back(self) -> None:
        """Undo what the passes so far have done to the buffers and to the recipe."""
        learner = self.learner
        if not learner.strategy.capabilities.lets_ranks_drift:  # settling would average the ranks
            learner.strategy.settle()
        if self._owns_new_buffers:
            learner.buffers.forget_new()
        learner.buffers.restore(self.buffers)
        self._restore_state()
        if isinstance(learner.recipe, Guest):
            learner.recipe.forget_passes()

    def count_items(self, *, after_failure: bool = False) -> None:
        """Find the denominators of the whole batch, in a round without gradients."""
        denominators = self.denominators
        assert denominators
        for micro in self.micros[: self.agreed.passes]:
            counting = denominators.counting(self.phase.loss, micro)
            self.learner.collect(self.phase, counting, self._rows(), micro)
        denominators.learn(after_failure=after_failure)
        self.take_back()

    def accumulate(self, *, gathers: bool, warms_up: bool) -> Means:
        """Raises `NeedsCollecting` if the loss calls `gather`, and `gathers` has not said so."""
        learner, phase, rows = self.learner, self.phase, self._rows()
        if gathers and len(self.micros) > 1:
            rows.collect(self.micros, lambda micro: learner.collect(phase, self._loss, rows, micro))
            self.take_back()
        if self.denominators and self.denominators.needs_counting(self.agreed.passes):
            self.count_items()
        if warms_up:
            with learner.inspector.leaving_no_writes():
                learner.accumulate(phase, self._loss, self.micros[-1], self.agreed, rows, last=True)
            learner.strategy.optimizer.zero_grad()  # DDP rounds differently into one that exists
            self._restore_state()
        means = self._round(rows)
        if rows.needs_second_round(learner.strategy.precision.compute_dtype):
            learner.strategy.discard_gradients()
            self.take_back()
            self._round(rows)
        return means

    @property
    def _loss(self) -> Loss:
        return self.phase.compiled or self.phase.loss

    def _rows(self) -> Rows:
        is_one_pass = len(self.micros) == 1
        return Rows(self.learner.world.data, self.agreed.samples, is_one_pass)

    def _round(self, rows: Rows) -> Means:
        learner, agreed, means = self.learner, self.agreed, Means()
        for number, micro in enumerate(self.micros[: agreed.passes], start=1):
            loss = (
                self.denominators.rescaling(self._loss, micro) if self.denominators else self._loss
            )
            with self.meter.around_pass(micro.weight):
                last = number == agreed.passes
                means.add(
                    learner.accumulate(self.phase, loss, micro, agreed, rows, last=last), micro
                )
        return means
