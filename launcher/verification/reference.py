"""Compute `verify`'s plain PyTorch reference, and diagnose recipes that depend on the split."""

import math
import pickle
from dataclasses import dataclass, replace
from functools import partial
from tempfile import TemporaryDirectory
from typing import Literal

import torch
from torch import nn

from launcher.base.errors import Failure, some
from launcher.distributed.place import Place
from launcher.records.entering import enter
from launcher.records.plan import Plan
from launcher.strategies.assembly import assemble
from launcher.verification.batches import UNDIVIDED, BatchSplit, collate_is_random
from launcher.verification.judgement import FP32, Baseline, DtypePair, TrainingResult, Tuning
from launcher.verification.plain import PlainTraining
from launcher.verification.plain_evaluation import evaluate_baseline

_LOSS_DECREASE = 0.05  # the fraction by which one step lowers the loss, to first order
_LONGEST_STEP = 0.02  # as a fraction of the weights' norm
_SCALE_HEADROOM = 8  # between the loss scale that the jobs get and the one that overflowed
_EXACT = 1e-3  # the relative error up to which gradients count as equal
_NO_SPLIT_ADVICE = "train on one rank, without train.micro_batch_size"


@dataclass(frozen=True)
class SplitDependence:
    """A batch split under which even plain PyTorch differs from the undivided batch, and why."""

    kind: Literal["allowed", "fault", "unclear"]
    explanation: str
    baseline: Baseline  # plain PyTorch's result under that split


@dataclass(frozen=True)
class Reference:
    """The undivided baseline that `Checks` compares jobs with, and the splits that differ."""

    tuning: Tuning
    baseline: Baseline
    dependences: dict[BatchSplit, SplitDependence]


def make_reference(plan: Plan, precisions: set[DtypePair], layouts: set[BatchSplit]) -> bytes:
    """Return a pickled `Reference`. Unpickled, its tensors would go through shared memory."""
    enter(plan)
    hardware = assemble(plan)[1].hardware
    with hardware.activate(Place("verify")), TemporaryDirectory() as folder:
        plan = replace(plan, folder=folder)  # a recipe may write to `context.folder`
        runs = _PlainRuns(
            partial(PlainTraining, plan, hardware, gathering=set()), precisions - {FP32}
        )
        baseline = runs.baseline(UNDIVIDED, runs.precisions)
        found = {layout: runs.dependence(layout, baseline) for layout in layouts - {UNDIVIDED}}
    tuning = replace(runs.tuning, scale=runs.scale / _SCALE_HEADROOM)
    dependences = {layout: dependence for layout, dependence in found.items() if dependence}
    return pickle.dumps(Reference(tuning, baseline, dependences))


class _PlainRuns:
    """Runs the plain PyTorch trainings behind a `Reference`, all with the same `Tuning`."""

    def __init__(self, start: "partial[PlainTraining]", precisions: set[DtypePair]) -> None:
        self.start, self.precisions = start, precisions
        first = start()
        self.scale, self.has_norms = first.scale, bool(first.norms)
        self._synchronises = first.plan.train.sync_batch_norm
        self.tuning = _tune(first)
        self.is_random = first.is_random or collate_is_random(first.source)

    def baseline(self, layout: BatchSplit, precisions: set[DtypePair], **options: bool) -> Baseline:
        training = self.start(layout, **options)
        baseline = Baseline(
            training.initial, training.trained, self._train_and_evaluate(training), {}
        )
        self.is_random |= training.is_random
        for precision in precisions:
            training = self.start(layout, precision, scale=self.scale)
            baseline.precision_errors[precision] = baseline.distance(
                self._train_and_evaluate(training)
            )
            self.scale = training.scale
        return baseline

    def _train_and_evaluate(self, training: PlainTraining) -> TrainingResult:
        return training.run(self.tuning)._replace(metrics=evaluate_baseline(training))

    def dependence(self, layout: BatchSplit, undivided: Baseline) -> SplitDependence | None:
        """Classify how the result depends on `layout`. Return None if a run should not differ."""
        split = self.baseline(layout, set())
        if not (faults := undivided.judge(split.exact, FP32).faults):
            return None
        options = {"is_split_invariant": True, "slices_global_batch": self.is_random}
        if self.has_norms or self.is_random:
            undivided = self.baseline(UNDIVIDED, set(), **options)
            faults = undivided.judge(self.baseline(layout, set(), **options).exact, FP32).faults
            if (
                not faults
                and self._synchronises
                and not (layout.micro_batch_size or self.is_random)
            ):
                return None
            if not faults:
                return SplitDependence(
                    "allowed",
                    self._explain_allowed_dependence(),
                    self.baseline(layout, self.precisions),
                )
        if all(fault.startswith("eval_") for fault in faults):
            return SplitDependence(
                "fault",
                "Only the evaluation depends on the split. Each value of loss() must be a mean "
                "over the items that weight() counts; compute any other in score(), from rows that "
                "do not depend on the rest of their batch.",
                split,
            )
        if cause := self._cause(layout, options):
            return SplitDependence("fault", cause, split)
        if self.is_random:
            return SplitDependence(
                "unclear",
                "The recipe draws random numbers that follow the micro-batch, so it cannot be told "
                "whether the split changes anything else. Draw them per sample, in the data set.",
                split,
            )
        return SplitDependence(
            "fault",
            "The loss couples the samples of a batch, as a contrastive one does, so each "
            "micro-batch computes another loss. Pass the rows that it compares through "
            "launcher.gather. Padding that the model does not mask has the same effect.",
            split,
        )

    def _explain_allowed_dependence(self) -> str:
        what = ["BatchNorm's statistics"] * self.has_norms + [
            "the recipe's random draws"
        ] * self.is_random
        return (
            f"{' and '.join(what)} depend on the micro-batch, as the manual allows, and nothing "
            "else does. Runs that split the batch are held to plain PyTorch on the same "
            "micro-batches."
        )

    def _cause(self, layout: BatchSplit, options: dict[str, bool]) -> str | None:
        """Explain why the result depends on the split. None means that the loss couples samples."""
        whole, parts = self.start(**options), self.start(layout, **options)
        gradients = [whole.first_gradients(phase)[0] for phase in whole.phases]
        if written := whole.changed():
            return (
                f"The loss changes {some(written)}. That happens once per micro-batch, and each "
                f"rank has its own. Compute it from the weights alone, or {_NO_SPLIT_ADVICE}."
            )
        # If the batch's gradient is a linear combination of the micro-batches' gradients, then only
        # their weights are wrong. Least squares finds the right ones.
        sums = []
        for phase, gradient in zip(parts.phases, gradients, strict=True):
            columns = torch.stack(parts.first_gradients(phase), dim=1)
            shares = torch.linalg.lstsq(columns, gradient[:, None], driver="gelsd").solution[:, 0]
            size = _EXACT * float(gradient.norm())
            if len(gradient) > len(shares) and float((columns @ shares - gradient).norm()) > size:
                return None
            sums.append(float(shares.sum()))
        if any(abs(total - 1) > 0.1 for total in sums):
            return (
                "The loss is not a mean: it grows or shrinks with the number of samples. Return a "
                "mean, and have the recipe's weight() give the number of items that it is over."
            )
        return (
            "A mean of loss() is over another number of items than the recipe's weight() says, "
            "which by default is the samples. Have weight(batch) give the number of items, such as "
            "the tokens that are not masked."
        )


def _tune(training: PlainTraining) -> Tuning:
    """Choose steps that are all clipped, long enough to measure and too short to turn chaotic."""
    batch = training.rolled_out(training.batches(1)[0], training.recipe.step)
    loss = training.backward(training.phases[0], batch)
    norm = float(nn.utils.clip_grad_norm_(training.parameters_of(training.phases[0]), math.inf))
    if not 0 < norm < math.inf:
        raise Failure(
            f"in plain PyTorch at fp32, the first step's gradient has norm {norm}.\n"
            "Check the recipe's data and loss."
        )
    size = math.hypot(*(float(training.initial[name].norm()) for name in training.trained))
    step = min(filter(None, (_LOSS_DECREASE * abs(loss) / norm, _LONGEST_STEP * size)), default=1.0)
    return Tuning(lr=step / (norm / 4), clip_norm=norm / 4, scale=training.scale)
