"""How far a run is from plain PyTorch, and how far it may be."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

# fp32's leaves room for one ReLU that a last-bit difference has switched, which can move a small
# network's update by 1e-3.
_FLOORS = {torch.float32: 2e-3, torch.float16: 5e-3, torch.bfloat16: 3e-2}
_HALF_WEIGHTS_FLOOR = 1e-1
_MARGIN = 4  # times what plain PyTorch loses: engines also keep their activations in half
_TOO_COARSE = 0.25

Pair = tuple[torch.dtype, torch.dtype]  # of the computation, and of the weights


@dataclass(frozen=True)
class Tuning:
    """The settings under which a comparison is sensitive."""

    lr: float
    clip_norm: float
    scale: float


class Trace(NamedTuple):
    """What one training left."""

    weights: Mapping[str, Tensor]  # the trained ones, at the end
    norms: list[float]  # of the gradient at each step; not finite where it was skipped


class Distance(NamedTuple):
    """Relative L2 errors. Clipping hides a wrongly scaled gradient from the first."""

    update: float
    grad_norm: float


class Verdict(NamedTuple):
    """A run's distance from plain PyTorch, and what that means."""

    word: str
    error: Distance
    plain: float
    limit: float


@dataclass(frozen=True)
class Baseline:
    """What plain PyTorch gives, to which runs are held."""

    tuning: Tuning
    initial: Mapping[str, Tensor]
    exact: Trace  # plain PyTorch in fp32
    own: dict[Pair, Distance]  # what plain PyTorch loses at each precision

    def judge(self, run: Trace, precision: Pair) -> Verdict:
        compute, stored = precision
        floor = _FLOORS[compute] if stored == torch.float32 else _HALF_WEIGHTS_FLOOR
        error, own = distance(run, self.exact, self.initial), self.own[precision]
        limit = max(floor, _MARGIN * own.update)
        norm_limit = max(floor, _MARGIN * own.grad_norm, min(own.update, _TOO_COARSE))
        if not (error.update <= limit and error.grad_norm <= norm_limit):
            word = "MISS"
        else:
            word = "ok" if own.update < _TOO_COARSE else "too coarse to tell"
        return Verdict(word, error, own.update, limit)


def distance(run: Trace, exact: Trace, initial: Mapping[str, Tensor]) -> Distance:
    wrong, moved = [], []
    for name, start in initial.items():
        end, wanted = run.weights[name], exact.weights[name] - start
        # Weights that are held in half precision began as rounded ones.
        update = end.float() - start.to(end.dtype).float()
        wrong.append(float(torch.linalg.vector_norm(update - wanted, dtype=torch.float64)))
        moved.append(float(torch.linalg.vector_norm(wanted, dtype=torch.float64)))
    ours, theirs = ([n if math.isfinite(n) else 0.0 for n in t.norms] for t in (run, exact))
    return Distance(
        math.hypot(*wrong) / math.hypot(*moved), math.dist(ours, theirs) / math.hypot(*theirs)
    )
