"""Find out whether a loss depends on how the batch is split, by trying it on a few samples.

The loss of some samples together must be the weighted mean of the losses of two parts of them. The
passes run in evaluation mode and without gradients, on all ranks alike, and leave no trace.
"""

import math
import pickle
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Literal

import torch
from torch import nn

from launcher.base.errors import Failure
from launcher.data.seeding import derive, host_state, seed_host, state_outside_torch
from launcher.data.sources import KEPT_SAMPLES, MicroBatch, Source
from launcher.distributed.collective_order import CollectiveMismatch
from launcher.distributed.world import World
from launcher.gathering import answering
from launcher.inspection.writes import BeforeWrites
from launcher.model.batch_norm import no_statistics
from launcher.model.draws import DrawsByRow
from launcher.model.objective import named_means
from launcher.optim.phase import Phase
from launcher.running import context
from launcher.training.exact_means import ClassLosses, Counted, Denominators, Loss
from launcher.training.metrics.accumulator import MetricAccumulator
from launcher.training.runner import ModelRunner

# Of the loss, by the narrowest type in it: another batch size may take other kernels.
_TOLERANCES = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 2e-2}
_FP8_TOLERANCE = 0.2
_SMALL_LOSS = 0.05  # below which a loss in half precision may be mostly rounding

Verdict = Literal["exact", "plain", "depends", "unknown"]
"""The parts add up with rescaled means, or only without, or not at all; or it cannot be told."""


class _Unknowable(Exception):
    """The trial can show nothing, for the reason that is given."""


class SplitCheck:
    """Keeps the first samples that a source has given, and tries losses on them."""

    def __init__(self, runner: ModelRunner, source: Source) -> None:
        self._runner, self._source = runner, source
        self._settings = train = runner.settings.train
        self._samples: list[bytes] = []
        self._alone = World(0, 1, runner.world.device)
        self._is_random = False  # whether the current trial has drawn numbers that follow the split
        self._take_back: Callable[[], None] = lambda: None  # what a trial's pass has changed
        self._known: dict[str, ClassLosses] = {}  # by the name of the loss
        self._uses: Counter[str] = Counter()  # of each loss since its first trial
        is_needed = train.exact_means or not train.allow_split_dependence
        source.keeps_samples = self._is_needed = is_needed and runner.may_split

    def offer(self, samples: Sequence[bytes]) -> None:
        self._samples += samples[: KEPT_SAMPLES - len(self._samples)]

    def before_update(self, phase: Phase) -> ClassLosses:
        """Check a phase's loss before its first update, and before its 10th, 100th and so on.

        In half precision, a model may have to learn something before a dependence shows.
        """
        runner, name = self._runner, phase.name or "loss"
        known = self._known_of(name, is_on=not phase.compiled)
        number = str(self._uses[name] + 1)
        # Going into evaluation mode would average ranks that are meant to drift apart.
        repeats = number.rstrip("0") == "1" and not runner.strategy.capabilities.lets_ranks_drift
        has_samples = True
        if self._is_needed and (number == "1" or repeats):
            try:
                with runner.inspector.evaluating(is_saved=False):
                    has_samples = self._check(name, phase.loss, known)
            except RuntimeError as error:  # of the engine, as it lets go of the weights
                raise runner.inspector.explain.explained(error, evaluating=False) from error
        self._uses[name] += has_samples
        return known

    def before_evaluation(self, loss: Loss) -> ClassLosses:
        """Check the loss before it is first evaluated. The model must be evaluating already."""
        known = self._known_of("loss", is_on=True)
        if self._is_needed and not self._uses["loss"]:
            self._uses["loss"] += self._check("loss", loss, known)
        return known

    def _known_of(self, name: str, is_on: bool) -> ClassLosses:
        if name not in self._known:
            self._known[name] = ClassLosses(is_on and self._settings.exact_means)
        return self._known[name]

    def _check(self, name: str, loss: Loss, known: ClassLosses) -> bool:
        """Stop the run if `loss` depends on the split. Returns False for lack of samples.

        All ranks must call it. `known` learns what the trials show.
        """
        world = self._runner.world
        share = -(-KEPT_SAMPLES // world.data.size) * (world.data.rank < KEPT_SAMPLES)
        samples = [sample for rank in world.data.gather(self._samples[:share]) for sample in rank]
        if len(samples) < 2:
            return False
        # A trial needs no more memory than a training pass, unless that has very few samples.
        usual = self._source.split.largest_micro_batch
        size = min(len(samples), KEPT_SAMPLES, usual if usual >= 4 else 2 * usual)
        with self._leaving_no_trace():
            for start, cut in _trials(len(samples), size):
                verdict, cause, parts = self._try(name, loss, known, samples[start:][:size], cut)
                # Rounding could lead ranks to different verdicts, and they must act alike.
                verdict, cause, parts, known.per_sample, known.is_on = world.broadcast(
                    (verdict, cause, parts, known.per_sample, known.is_on)
                )
                if parts:
                    known.learn(parts)
                if verdict == "plain":
                    known.is_on = False
                if verdict == "depends" and not self._settings.allow_split_dependence:
                    raise _dependence(name, cause)
                if verdict == "unknown":
                    print(f"whether {name}() depends on the split was not checked: {cause}")
                    break
        return True

    @contextmanager
    def _leaving_no_trace(self) -> Iterator[None]:
        runner, was_filler = self._runner, context.is_filler
        restore_state = runner.inspector.state.snapshot(everything=True)
        buffers, frozen = runner.buffers.snapshot(), runner.temporarily_frozen()

        def take_back() -> None:
            runner.buffers.forget_new()
            runner.buffers.restore(buffers)
            runner.freeze_temporarily(frozen)
            restore_state()

        context.is_filler, self._take_back = True, take_back
        try:
            with no_statistics(), _uncompiled(self._settings.compile):
                yield
        finally:
            context.is_filler, self._take_back = was_filler, lambda: None

    def _try(
        self, name: str, loss: Loss, known: ClassLosses, samples: list[bytes], cut: int
    ) -> tuple[Verdict, str, list[Counted]]:
        def with_gradients(model: nn.Module, batch: Any) -> Any:
            with torch.enable_grad():
                return loss(model, batch)

        try:
            try:
                return self._compare(name, loss, known, samples, cut)
            except Failure:  # a loss that takes gradients of its own
                return self._compare(name, with_gradients, known, samples, cut)
        except (Exception, CollectiveMismatch) as error:  # a real pass shows a real fault
            return "unknown", f"{type(error).__name__}: {error}", []

    def _compare(
        self, name: str, loss: Loss, known: ClassLosses, samples: list[bytes], cut: int
    ) -> tuple[Verdict, str, list[Counted]]:
        self._is_random, size = False, len(samples)
        whole = self._collated(samples, range(size))
        pieces = [self._collated(samples, rows) for rows in (range(cut), range(cut, size))]
        if len(pieces := [piece for piece in pieces if piece.weight]) == 0:
            return "exact", "", []
        known.is_on &= not whole.counts  # `weight` then counts for each mean

        magnitudes: list[float] = []  # parts that cancel out leave their rounding errors behind

        def mean(micros: list[MicroBatch], losses: list[Loss]) -> float:
            means = MetricAccumulator()
            for micro, each in zip(micros, losses, strict=True):
                means.add(result := self._run(name, each, known, micro, size), micro)
                magnitudes.append(abs(float(result["loss"])))
            return means.across(self._alone)["loss"]

        weight = sum(piece.weight for piece in pieces)
        together, apart = (Denominators(known, self._alone, weight) for _ in range(2))
        expected = mean([whole], [together.counting(loss, whole)])
        if not math.isfinite(expected):
            raise _Unknowable("the loss is not finite")
        plain = mean(pieces, [apart.counting(loss, piece) for piece in pieces])
        parts = apart.exchange()
        _find_loops_over_samples(known, together.exchange(), parts)
        exact = plain
        if known.is_on and not known.are_in_proportion(parts):
            exact = mean(pieces, [apart.rescaling(loss, piece) for piece in pieces])
        margin = self._margin(max(filter(math.isfinite, magnitudes)))
        if abs(exact - expected) <= margin:
            return "exact", "", parts
        if self._is_random:
            return "unknown", "it draws random numbers for the micro-batch as a whole", parts
        if abs(plain - expected) <= margin:
            return "plain", "", parts
        return (
            "depends",
            f"{size} samples give {expected:.6g}, and their two parts {exact:.6g}",
            parts,
        )

    def _collated(self, samples: list[bytes], rows: range) -> MicroBatch:
        seed_host(derive(self._runner.settings.seed, "split check"))
        before = host_state()
        batch = self._source.collate([pickle.loads(samples[row]) for row in rows])
        self._is_random |= host_state() != before
        return self._source.micro_batch(batch, rows)

    def _run(
        self, name: str, loss: Loss, known: ClassLosses, micro: MicroBatch, size: int
    ) -> dict[str, torch.Tensor]:
        runner, draws = self._runner, DrawsByRow(range(micro.offset, size)[: micro.samples], size)

        def gather(rows: tuple[Any, ...]) -> tuple[Any, ...]:
            known.is_on = False
            raise _Unknowable("it calls gather()")

        def call(model: nn.Module, batch: Any) -> Any:
            before = state_outside_torch()
            with BeforeWrites(runner.strategy, runner.inspector.keep), draws, answering(gather):
                result = loss(model, batch)
            self._is_random |= draws.has_other_draws or state_outside_torch() != before
            return result

        try:
            result = runner.infer(call, micro, offset=0, is_first=True)
        finally:
            self._take_back()
        return named_means(result, micro.counts or (), name)

    def _margin(self, magnitude: float) -> float:
        """How far rounding alone can move a loss of this magnitude."""
        dtype = self._runner.strategy.precision.narrowest_dtype
        if dtype == torch.float32 and self._runner.settings.hardware.tf32:
            dtype = torch.float16
        tolerance = _TOLERANCES.get(dtype, _FP8_TOLERANCE)
        return tolerance * max(magnitude, 0.01 if dtype == torch.float32 else _SMALL_LOSS)


def _trials(samples: int, size: int) -> list[tuple[int, int]]:
    """Where each trial's samples begin, and where they are cut.

    Two parts may have the same mean count by chance, so the trials differ in both.
    """
    last = samples - size
    if size == 2:
        return [(start, 1) for start in range(0, last + 1, 2)][:6]
    return [(0, size // 2), (last, size - 1), (last // 2, max(1, size // 4))]


def _find_loops_over_samples(
    known: ClassLosses, whole: list[Counted], parts: list[Counted]
) -> None:
    """A site that more samples call more often gives means over single samples, which are right."""
    for site, count in Counter(call.site for each in whole for call in each.counts).items():
        most = max(sum(call.site == site for call in part.counts) for part in parts)
        known.per_sample[site] = known.per_sample.get(site, False) or count > most


def _uncompiled(compiles: bool) -> AbstractContextManager[Any]:
    """Other shapes would have compiled blocks compiled again. torch 2.5 has no way to avoid it."""
    stance = getattr(torch.compiler, "set_stance", None)
    return stance("force_eager") if compiles and stance else nullcontext()


def _dependence(name: str, evidence: str) -> Failure:
    return Failure(
        f"the recipe's {name}() depends on how the batch is split: {evidence}. So the result "
        "would change with the number of ranks and with train.micro_batch_size.\n"
        "Return a mean. If it is over other items than the samples, as with a mask, have "
        "weight(batch) count them. If the loss couples samples, or the count arises in it, use "
        "launcher.gather(). `verify` tells which it is.\n"
        "If a loss for each micro-batch is what you mean, add train.allow_split_dependence=true."
    )
