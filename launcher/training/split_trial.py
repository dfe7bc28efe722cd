"""Compare the loss of a few samples with the weighted mean of the losses of two parts of them.

The two are equal unless the loss depends on how a batch is split. The passes run without gradients,
on the same samples on all ranks, and in fp32 where possible, since half precision would hide a
small dependence in its rounding.
"""

import itertools
import math
import pickle
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple

import torch
from torch import nn

from launcher.base.errors import Failure
from launcher.data.seeding import derive, host_state, seed_host, state_outside_torch
from launcher.data.sources import MicroBatch, Source
from launcher.distributed.collective_order import CollectiveMismatch
from launcher.distributed.world import World
from launcher.gathering import answering
from launcher.inspection.writes import BeforeWrites
from launcher.model.batch_norm import no_statistics
from launcher.model.draws import DrawsByRow
from launcher.model.objective import NamedMeans, named_means
from launcher.model.upcasting import upcasting
from launcher.running import context
from launcher.training.exact_means import ClassLosses, Counted, Denominators, Loss
from launcher.training.metrics.accumulator import MetricAccumulator
from launcher.training.runner import ModelRunner, Position

# Relative to the loss, by the narrowest type in it: another batch size may take other kernels.
_TOLERANCES = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 2e-2}
_UPCAST_TOLERANCE = 2e-4  # since an engine, or a write in place, may still round some values
_FP8_TOLERANCE = 0.2
_SMALL_LOSS = 0.02  # below which a loss may be mostly rounding


class Verdict(Enum):
    """What a trial shows."""

    EXACT = auto()  # the parts add up, with their classification losses rescaled
    EXACT_WITHOUT_RESCALING = auto()  # only without: the recipe corrects those itself
    DEPENDS = auto()
    RANDOM = auto()  # they differ, and so do the random numbers that they have drawn
    UNKNOWN = auto()  # the loss could not be run, or does not repeat


class TrialResult(NamedTuple):
    """A verdict, with what a message needs and with the parts' counts of targets."""

    verdict: Verdict
    evidence: str = ""
    parts: tuple[Counted, ...] = ()


class _Inconclusive(Exception):
    """The trial can show nothing, for the reason that is given."""


@dataclass
class SplitTrial:
    """Tries the loss `name` for `SplitCheck`. It notes in `known` what it sees of loops."""

    runner: ModelRunner
    source: Source
    name: str
    loss: Loss
    known: ClassLosses
    is_training: bool  # whether the model is in training mode, with dropout off

    def __post_init__(self) -> None:
        dtypes = [self.runner.strategy.precision.narrowest_dtype, *self.runner.frozen.dtypes]
        self._dtype = min(dtypes, key=lambda dtype: dtype.itemsize)
        self._alone = World(0, 1, self.runner.world.device)
        self._roll_back: Callable[[], None] = lambda: None  # undoes what a pass has changed
        self._upcasts = self._takes_gradients = False
        self._collate_draws: list[Any] = []  # for each micro-batch, something that stands for them
        self._loss_draws: list[Any] = []

    @contextmanager
    def leaving_no_trace(self) -> Iterator[None]:
        """Entered around all calls of `run`."""
        runner, was_filler = self.runner, context.is_filler
        restore_recipe = runner.inspector.snapshot_recipe(everything=True)
        buffers = runner.buffers.snapshot()
        frozen = runner.layout.temporarily_frozen(runner.strategy)

        def roll_back() -> None:
            runner.buffers.forget_new()
            runner.buffers.restore(buffers)
            runner.layout.freeze_temporarily(runner.strategy, frozen)
            restore_recipe()

        context.is_filler, self._roll_back = True, roll_back
        try:
            with no_statistics(), runner.uncompiled():
                yield
        finally:
            context.is_filler = was_filler

    def run(self, samples: list[bytes], cut: int) -> TrialResult:
        """A loss that fails is tried with gradients on, which it may need, and then as it trains.

        If all fail, a real pass will show the real fault.
        """
        upcasts = [True, False] if self._dtype.itemsize == 2 else [False]
        for self._upcasts, self._takes_gradients in itertools.product(upcasts, [False, True]):
            try:
                return self._compare(samples, cut)
            except _Inconclusive as reason:
                return TrialResult(Verdict.UNKNOWN, str(reason))
            except (Exception, CollectiveMismatch) as error:
                cause = f"{type(error).__name__}: {error}"
                if not (self._upcasts or isinstance(error, Failure)):
                    break
        return TrialResult(Verdict.UNKNOWN, cause)

    def _compare(self, samples: list[bytes], cut: int) -> TrialResult:
        known, size = self.known, len(samples)
        self._collate_draws, self._loss_draws = [], []
        whole = self._collated(samples, range(size))
        pieces = [self._collated(samples, rows) for rows in (range(cut), range(cut, size))]
        if not (pieces := [piece for piece in pieces if piece.weight]):
            return TrialResult(Verdict.EXACT)
        known.is_on &= not whole.counts  # `weight` then counts for each mean
        magnitudes: list[float] = []  # parts that cancel out leave their rounding errors behind

        def mean(
            micros: list[MicroBatch], wrap: Callable[[Loss, MicroBatch], Loss], seed: int = 0
        ) -> float:
            metrics = MetricAccumulator()
            for micro in micros:
                metrics.add(
                    means := self._run_pass(wrap(self.loss, micro), micro, size, seed), micro
                )
                magnitudes.append(
                    sum(abs(float(means[n])) for n in micro.counts or ["loss"] if n in means)
                )
            return metrics.across(self._alone)["loss"]

        weight = sum(piece.weight for piece in pieces)
        together, apart = (Denominators(known, self._alone, weight) for _ in range(2))
        if not math.isfinite(expected := mean([whole], together.counting)):
            raise _Inconclusive("the loss is not finite")
        exact = plain = mean(pieces, apart.counting)
        parts = tuple(apart.exchange())
        _find_loops_over_samples(known, together.exchange(), parts)
        if known.is_on and not known.are_in_proportion(parts):
            exact = mean(pieces, apart.rescaling)
        margin = self._tolerance() * max(_SMALL_LOSS, *filter(math.isfinite, magnitudes))
        if abs(exact - expected) <= margin:
            return TrialResult(Verdict.EXACT, parts=parts)
        if any(each != own[0] for own in (self._collate_draws, self._loss_draws) for each in own):
            return TrialResult(Verdict.RANDOM, parts=parts)
        if abs(plain - expected) <= margin:
            return TrialResult(Verdict.EXACT_WITHOUT_RESCALING, parts=parts)
        # Training mode may draw where no dispatch mode sees it, as fused kernels' dropout does.
        if abs(mean([whole], together.counting, seed=self.is_training) - expected) > margin:
            return TrialResult(Verdict.UNKNOWN, "it gives another value each time", parts)
        evidence = f"{size} samples give {expected:.6g}, and their two parts {exact:.6g}"
        return TrialResult(Verdict.DEPENDS, evidence, parts)

    def _collated(self, samples: list[bytes], rows: range) -> MicroBatch:
        seed_host(derive(self.runner.settings.seed, "split check"))
        batch = self.source.collate([pickle.loads(samples[row]) for row in rows])
        self._collate_draws.append(host_state())
        return self.source.micro_batch(batch, rows)

    def _run_pass(self, loss: Loss, micro: MicroBatch, size: int, seed: int) -> NamedMeans:
        """All passes have one seed, so a draw that does not depend on the batch's size repeats."""
        runner = self.runner
        draws = DrawsByRow(range(micro.offset, size)[: micro.samples], size)

        def gather(rows: tuple[Any, ...]) -> tuple[Any, ...]:
            self.known.is_on = False
            raise _Inconclusive("it calls gather()")

        def call(model: nn.Module, batch: Any) -> Any:
            with (
                BeforeWrites(runner.strategy, runner.inspector.keep),
                upcasting() if self._upcasts else nullcontext(),
                draws,
                answering(gather),
                torch.set_grad_enabled(self._takes_gradients),
            ):
                if runner.rollout:
                    with torch.no_grad():
                        batch = runner.rollout.method(model, batch)
                result = loss(model, batch)
            self._loss_draws.append((draws.history, state_outside_torch()))
            return result

        try:
            result = runner.infer(call, micro, Position(), True, ("evaluation", int(seed)))
        finally:
            self._roll_back()
        return named_means(result, micro.counts or (), self.name)

    def _tolerance(self) -> float:
        if self.runner.settings.hardware.tf32 and (self._upcasts or self._dtype == torch.float32):
            return _TOLERANCES[torch.float16]  # TF32 has as many bits of mantissa
        return _UPCAST_TOLERANCE if self._upcasts else _TOLERANCES.get(self._dtype, _FP8_TOLERANCE)


def _find_loops_over_samples(
    known: ClassLosses, whole: list[Counted], parts: tuple[Counted, ...]
) -> None:
    """A site that more samples call more often gives means over single samples, which are right."""
    for site, count in Counter(call.site for each in whole for call in each.counts).items():
        most = max(sum(call.site == site for call in part.counts) for part in parts)
        known.per_sample[site] = known.per_sample.get(site, False) or count > most
