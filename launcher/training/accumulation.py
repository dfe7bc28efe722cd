"""Decide which forward and backward passes an update runs.

Usually that is one for each micro-batch, with fillers so that all ranks run equally many. A loss
that needs the whole batch first takes a round without gradients: to cache the rows of `gather`
(gather.py), or to count the targets of a classification loss (exact_means.py).
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from launcher.data.sources import MicroBatch
from launcher.optim.phase import Phase
from launcher.training.exact_means import Denominators, Loss
from launcher.training.gather import GatherCache, GatherCacheMiss
from launcher.training.metrics.accumulator import MetricAccumulator
from launcher.training.recovery import UpdateTransaction
from launcher.training.runner import ModelRunner, TrainingPass
from launcher.training.split_check import SplitCheck
from launcher.training.sync import GlobalBatchInfo, filler_micro_batches

Accumulate = Callable[[Iterable[TrainingPass]], MetricAccumulator]
"""Runs some passes forward and backward: `TrainStep._accumulate`."""


@dataclass
class _PhaseNeeds:
    """What a phase's earlier updates in this process have shown."""

    warmup: bool  # whether the engine has yet to run its warm-up pass
    gather: bool = False  # whether the loss calls `gather`


class PassPlanner:
    """Makes the `Accumulation` of each update. Without a `split_check`, no mean is rescaled."""

    def __init__(self, runner: ModelRunner, split_check: SplitCheck | None) -> None:
        self._runner, self._split_check = runner, split_check
        self._needs: dict[str, _PhaseNeeds] = {}

    def plan(
        self,
        phase: Phase,
        micro_batches: list[MicroBatch],
        batch: GlobalBatchInfo,
        transaction: UpdateTransaction,
    ) -> "Accumulation":
        """All ranks must call it. Before a phase's first update, it also tries out the loss."""
        runner, data = self._runner, self._runner.world.data
        if (needs := self._needs.get(phase.name)) is None:
            needs = self._needs[phase.name] = _PhaseNeeds(runner.strategy.needs_warmup_pass)
        fillers = filler_micro_batches(runner.world, micro_batches, batch, extra=needs.warmup)
        micros = [*micro_batches, *fillers]
        if runner.needs_proof:
            with runner.inspector.evaluating(is_saved=False):
                runner.prove(phase.loss, micros[0])
        denominators = None
        if self._split_check and batch.is_split(data):
            known = self._split_check.before_update(phase)
            if known.is_on and not (needs.gather or batch.counts):
                denominators = Denominators(known, data, batch.weight)
        return Accumulation(runner, phase, needs, micros, batch, transaction, denominators)


@dataclass
class Accumulation:
    """The passes of one update. They leave its gradient with the strategy."""

    runner: ModelRunner
    phase: Phase
    needs: _PhaseNeeds
    micros: list[MicroBatch]  # with the fillers, and with one more if the engine is to warm up
    batch: GlobalBatchInfo
    transaction: UpdateTransaction
    denominators: Denominators | None
    has_retried: bool = False

    def run(self, accumulate: Accumulate) -> MetricAccumulator:
        """Run all the rounds that the gradient takes, and return the loss's means."""
        try:
            metrics = self._run_rounds(accumulate)
        except GatherCacheMiss:  # the loss has called `gather` for the first time
            self.needs.gather, self.denominators = True, None
            self.transaction.roll_back_passes()
            metrics = self._run_rounds(accumulate)
        self.needs.warmup = False
        self.runner.layout.check_still_frozen(self.runner.strategy)
        if self.denominators and (mismatch := self.denominators.mismatch()) is not None:
            self.runner.strategy.coalesced.veto_if(mismatch)
        return metrics

    def prepare_retry(self) -> bool:
        """After a norm that is not finite: whether that was a veto, so that `run` is due again.

        All ranks must call it.
        """
        if self.has_retried or not (self.denominators and self.denominators.has_failed()):
            return False
        self.has_retried = True
        self.transaction.roll_back_passes()
        self._count_targets(self.denominators, after_failure=True)
        return True

    def _run_rounds(self, accumulate: Accumulate) -> MetricAccumulator:
        runner, cache = self.runner, self._new_cache()
        if self.needs.gather and len(self.micros) > 1:
            cache.collect(self.micros, lambda m: runner.forward_only(self._pass(m, cache)))
            self.transaction.roll_back_passes()
        if self.denominators and self.denominators.needs_counting(self.batch.passes):
            self._count_targets(self.denominators, after_failure=False)
        if self.needs.warmup:
            with runner.inspector.leaving_no_writes():
                accumulate([self._pass(self.micros[-1], cache)])
            # Reset `.grad` to None: accumulating into an existing gradient changes DDP's rounding.
            runner.strategy.optimizer.zero_grad()
            self.transaction.restore_recipe()
        metrics = accumulate(self._passes(cache))
        if cache.needs_second_round(runner.strategy.precision.compute_dtype):
            runner.strategy.discard_gradients()
            self.transaction.roll_back_passes()
            accumulate(self._passes(cache))
        return metrics

    def _count_targets(self, denominators: Denominators, *, after_failure: bool) -> None:
        """Find the denominators of the whole batch, in a round without gradients."""
        for micro in self.micros[: self.batch.passes]:
            counting = denominators.counting(self.phase.loss, micro)
            self.runner.forward_only(self._pass(micro, self._new_cache(), counting))
        denominators.learn(after_failure=after_failure)
        self.transaction.roll_back_passes()

    def _passes(self, cache: GatherCache) -> Iterable[TrainingPass]:
        for number, micro in enumerate(self.micros[: self.batch.passes], start=1):
            loss = self.denominators.rescaling(self._loss, micro) if self.denominators else None
            yield self._pass(micro, cache, loss, is_last=number == self.batch.passes)

    def _pass(
        self, micro: MicroBatch, cache: GatherCache, loss: Loss | None = None, is_last: bool = True
    ) -> TrainingPass:
        return TrainingPass(self.phase, loss or self._loss, micro, self.batch, cache, is_last)

    @property
    def _loss(self) -> Loss:
        return self.phase.compiled or self.phase.loss

    def _new_cache(self) -> GatherCache:
        return GatherCache(self.runner.world.data, self.batch.samples, len(self.micros) == 1)
