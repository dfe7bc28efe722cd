"""Measure how far a run is from plain PyTorch, and decide whether that is within tolerance."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

DtypePair = tuple[
    torch.dtype, torch.dtype
]  # the compute dtype, and the dtype of the stored weights
FP32: DtypePair = (torch.float32, torch.float32)
FP8 = torch.float8_e4m3fn  # in the blocks' matmuls, with bf16 around them

# The smallest tolerance for each compute dtype. fp32's allows for one ReLU that a last-bit
# difference has switched, which can move a small network's update by 1e-3.
_FLOORS = {torch.float32: 2e-3, torch.float16: 5e-3, torch.bfloat16: 3e-2, FP8: 1e-1}
_HALF_WEIGHTS_FLOOR = 1e-1
_MARGIN = 4  # times plain PyTorch's own error: engines also keep their activations in half
_TENSOR_MARGIN = 10  # times the limit: a single tensor's update is noisier than the whole one
_DISCRETE_METRIC_TOLERANCE = 0.05  # in half precision, for a metric such as an accuracy
TOO_COARSE = 0.25  # if plain PyTorch's own error is this large, a comparison tells nothing


@dataclass(frozen=True)
class Tuning:
    """The SGD rate, clip norm and loss scale at which a short run exposes a wrong gradient."""

    lr: float
    clip_norm: float
    scale: float


class TrainingResult(NamedTuple):
    """What is compared of one training, be it a real job or the plain loop."""

    state: Mapping[str, Tensor]  # every parameter and persistent buffer, at the end
    norms: list[float]  # of the gradient at each step; not finite where it was skipped
    metrics: Mapping[str, float]  # of the evaluation at the end


class Distance(NamedTuple):
    """How two trainings differ. Clipping hides a wrongly scaled gradient from all but the norms."""

    update: float  # relative L2 error of the trained weights' total change
    grad_norm: float  # the same of the gradient norms
    tensor_errors: dict[str, float]  # the L2 error of each tensor's change
    tensor_changes: dict[str, float]  # the L2 norm of each tensor's expected change
    metrics: dict[str, float]  # the absolute error of each


class Verdict(NamedTuple):
    """The result of `Baseline.judge`. The run passes if `faults` is empty."""

    error: Distance
    plain: float  # plain PyTorch's own update error at this precision
    limit: float  # the tolerance for `error.update`
    faults: list[str]  # a message for each exceeded tolerance, worst first


@dataclass(frozen=True)
class Baseline:
    """Plain PyTorch's result in fp32, against which `verify` and `doctor` judge a run.

    `precision_errors` has plain PyTorch's own distance from that result at lower precisions. The
    tolerances are multiples of it.
    """

    initial: Mapping[str, Tensor]
    trained: Sequence[str]
    exact: TrainingResult
    precision_errors: dict[DtypePair, Distance]

    def distance(self, run: TrainingResult) -> Distance:
        errors, changes = {}, {}
        for name, wanted in self.exact.state.items():
            start, end = self.initial.get(name), run.state.get(name)
            if start is None or start.shape != wanted.shape:
                start = torch.zeros_like(wanted)
            change = _as_float64(wanted) - _as_float64(start)
            changes[name] = _norm(change)
            # Weights that are held in half precision began as rounded ones.
            is_saved = end is not None and end.shape == wanted.shape
            got = (
                _as_float64(end) - _as_float64(start.to(end.dtype))
                if end is not None and is_saved
                else None
            )
            errors[name] = math.inf if got is None else _norm(got - change)
        actual, expected = (
            [n if math.isfinite(n) else 0.0 for n in t.norms] for t in (run, self.exact)
        )
        metrics = {
            name: _difference(run.metrics.get(name, math.nan), value)
            for name, value in self.exact.metrics.items()
        }
        update = _ratio(
            *(math.hypot(*(sizes[n] for n in self.trained)) for sizes in (errors, changes))
        )
        return Distance(
            update,
            _ratio(math.dist(actual, expected), math.hypot(*expected)),
            errors,
            changes,
            metrics,
        )

    def judge(self, run: TrainingResult, precision: DtypePair) -> Verdict:
        compute, stored = precision
        floor = _FLOORS[compute] if stored == torch.float32 else _HALF_WEIGHTS_FLOOR
        error = self.distance(run)
        rounding = self.precision_errors.get(precision) or self.distance(self.exact)
        errors, changes = error.tensor_errors, error.tensor_changes
        limit = max(floor, _MARGIN * rounding.update)
        total = math.hypot(*(changes[name] for name in self.trained))

        def allowed(name: str) -> float:
            if name not in self.trained:
                return max(limit * changes[name], _MARGIN * rounding.tensor_errors[name])
            alone = max(0.1, _TENSOR_MARGIN * limit) * changes[name]
            return max(
                alone, _TENSOR_MARGIN * rounding.tensor_errors[name], limit * total / _TENSOR_MARGIN
            )

        names = [name for name in errors if not errors[name] <= allowed(name)]
        if not error.update <= limit:
            names.append(max(self.trained, key=errors.__getitem__))
        # A tensor that is not trained is more likely to be the cause than an effect.
        names.sort(key=lambda n: (n in self.trained, -_ratio(errors[n], changes[n])))
        faults = [_describe(name, error) for name in dict.fromkeys(names)]
        if not error.grad_norm <= max(
            floor, _MARGIN * rounding.grad_norm, min(rounding.update, TOO_COARSE)
        ):
            faults.append(f"the gradient norms are off by {error.grad_norm:.1e} of their size")
        for name, wanted in self.exact.metrics.items():
            counted = _DISCRETE_METRIC_TOLERANCE * (precision != FP32 and name != "eval_loss")
            tolerance = max(limit * abs(wanted), _MARGIN * rounding.metrics[name], counted, 1e-6)
            if error.metrics[name] > tolerance:
                faults.append(f"{name} is {run.metrics.get(name, math.nan):.5g}, not {wanted:.5g}")
        return Verdict(error, rounding.update, limit, faults)


def _describe(name: str, error: Distance) -> str:
    if error.tensor_errors[name] == math.inf:
        return f"{name} is not saved as plain PyTorch has it"
    if not error.tensor_changes[name]:
        return f"{name} has changed, and should not have"
    relative = error.tensor_errors[name] / error.tensor_changes[name]
    return f"{name} is off by {relative:.1e} of its change"


def _as_float64(tensor: Tensor) -> Tensor:
    """Convert for subtraction, so that a mask's infinities cancel and a NaN gives a huge error."""
    real = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    return real.double().nan_to_num(1e50, 1e60, -1e60)


def _norm(tensor: Tensor) -> float:
    return float(torch.linalg.vector_norm(tensor))


def _ratio(error: float, size: float) -> float:
    return error / size if size else math.inf if error else 0.0


def _difference(got: float, wanted: float) -> float:
    if math.isfinite(got) and math.isfinite(wanted):
        return abs(got - wanted)
    return math.inf if math.isfinite(got) or math.isfinite(wanted) else 0.0
