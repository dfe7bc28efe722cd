"""Optimizers that torch lacks, or whose torch version would depend on how a batch is split."""

import math
from collections.abc import Iterable
from typing import Any, Literal

import torch
from torch import Tensor
from torch.optim import Optimizer

from launcher.values import Count, Fraction, NonNegative

__all__ = ["Muon"]

_QUINTIC = (3.4445, -4.7750, 2.0315)  # from Keller Jordan's Muon


class Muon(Optimizer):
    """Muon: momentum SGD whose update for each matrix is approximately orthogonalised.

    It is the algorithm of `torch.optim.Muon`, but iterates in fp32: in bf16, a change in the
    gradient's last bit changes the update by several percent. A tensor of more dimensions is
    flattened after its first. The launcher gives it only matrices. The other parameters go to
    AdamW, at the same rate and weight decay, and `betas` and `eps` are for that.
    """

    def __init__(
        self,
        params: Iterable[Any],
        lr: NonNegative = 1e-3,
        weight_decay: NonNegative = 0.01,
        momentum: Fraction = 0.95,
        nesterov: bool = True,
        ns_steps: Count = 5,
        adjust_lr_fn: Literal["match_rms_adamw", "original"] = "match_rms_adamw",
        betas: tuple[float, float] = (0.9, 0.999),
        eps: NonNegative = 1e-8,
    ) -> None:
        settings = {"lr": lr, "weight_decay": weight_decay, "momentum": momentum}
        settings |= {"nesterov": nesterov, "ns_steps": ns_steps}
        super().__init__(params, {**settings, "adjust_lr_fn": adjust_lr_fn})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is not None:
                    self._update(weight, weight.grad, group)

    def _update(self, weight: Tensor, gradient: Tensor, group: dict[str, Any]) -> None:
        state, momentum = self.state[weight], group["momentum"]
        if "momentum_buffer" not in state:
            state["momentum_buffer"] = torch.zeros_like(weight)
        average = state["momentum_buffer"].lerp_(gradient, 1 - momentum)
        direction = gradient.lerp(average, momentum) if group["nesterov"] else average
        matrix = _orthogonalised(direction.flatten(1).float(), group["ns_steps"])
        rows, columns = matrix.shape
        if group["adjust_lr_fn"] == "original":
            size = math.sqrt(max(1, rows / columns))
        else:  # as large as a typical update of AdamW's, so that one rate suits both
            size = 0.2 * math.sqrt(max(rows, columns))
        weight.mul_(1 - group["lr"] * group["weight_decay"])
        weight.add_(matrix.reshape(weight.shape), alpha=-group["lr"] * size)


def _orthogonalised(matrix: Tensor, steps: int) -> Tensor:
    """A Newton-Schulz iteration, which takes every singular value close to 1."""
    if len(matrix) > matrix.shape[1]:
        return _orthogonalised(matrix.T, steps).T
    a, b, c = _QUINTIC
    x: Tensor = matrix / matrix.norm().clamp(min=1e-7)
    for _ in range(steps):
        gram = x @ x.T
        x = a * x + (b * gram + c * gram @ gram) @ x
    return x
