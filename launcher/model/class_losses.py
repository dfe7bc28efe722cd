"""Intercept torch's classification losses, whose mean is over items that only they count.

`cross_entropy` and `nll_loss` divide by the number of targets that are not ignored, or by the sum
of their class weights. A torch function mode would slow down every other operation, so their two
kernels are replaced instead, which also reaches the modules and any imported name.
"""

import sys
import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from launcher.base.callers import DRIVERS, users_line
from launcher.base.errors import Failure
from launcher.distributed.torch_internals.dispatch import LOSS_KERNELS
from launcher.distributed.torch_internals.tensors import is_dtensor
from launcher.distributed.torch_internals.tracing import is_being_traced

_KERNELS = {name: LOSS_KERNELS[name] for name in ("cross_entropy_loss", "nll_loss_nd")}
_MEAN = 1  # torch's number for reduction="mean"

Site = tuple[tuple[str, str, int], ...]
"""The module, function and line of each frame that leads from the recipe's loss to a call."""


class Call(NamedTuple):
    """Names one call of a classification loss alike in every micro-batch and on every rank."""

    site: Site
    number: int  # of the earlier calls from that site in this pass


Rescaling = Callable[[Call, Tensor, int], Tensor | None]
"""Given a call, its denominator and its number of targets: a factor for its mean, or None."""


@contextmanager
def intercepting(rescaling: Rescaling) -> Iterator[None]:
    """Entered around one forward pass. Compiled code is not reached."""
    seen: Counter[Site] = Counter()
    for name, kernel in _KERNELS.items():
        LOSS_KERNELS[name] = partial(_intercepted, kernel, rescaling, seen, torch.is_grad_enabled())
    try:
        yield
    finally:
        LOSS_KERNELS.update(_KERNELS)


def _intercepted(
    kernel: Callable[..., Tensor],
    rescaling: Rescaling,
    seen: Counter[Site],
    has_gradients: bool,
    scores: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: int,
    ignore_index: int,
    *smoothing: float,
) -> Tensor:
    options = (target, weight, reduction, ignore_index, *smoothing)
    if torch.compiler.is_compiling() or is_being_traced():
        return kernel(scores, *options)
    if reduction != _MEAN or scores.ndim < 2 or is_dtensor(scores):
        return kernel(scores, *options)
    # A view of its own, so that the hook below sees the gradient of this call alone.
    scores = scores if weight is None else scores.view_as(scores)
    mean = kernel(scores, *options)
    site = _site()
    seen[site] += 1
    count = _denominator(scores, target, weight, ignore_index)
    positions = scores.numel() // max(1, scores.shape[1])
    if (factor := rescaling(Call(site, seen[site] - 1), count, positions)) is None:
        return mean
    if has_gradients and _is_in_autograd_function() and factor != 1:
        raise Failure(
            f"a classification loss{users_line()} has ignored targets or class weights, and runs "
            "in reentrant checkpointing or in an autograd.Function, where it cannot be made a mean "
            "over the whole batch.\nUse use_reentrant=False, or have the recipe's weight() count "
            "the targets."
        )
    if weight is not None and scores.requires_grad:  # classes of weight 0 alone would give 0 / 0
        scores.register_hook(lambda gradient: gradient.where(factor != 0, 0))
    rescaled: Tensor = _Rescale.apply(mean, factor)  # type: ignore[no-untyped-call]
    return rescaled


class _Rescale(torch.autograd.Function):
    """Multiplies by a factor, of which 0 also removes the NaN of an empty mean.

    It saves no tensor, so activation checkpointing may recompute the loss without it.
    """

    @staticmethod
    def forward(ctx: Any, mean: Tensor, factor: Tensor) -> Tensor:
        ctx.factor = factor
        return (mean * factor).where(factor != 0, 0).to(mean.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return (gradient * ctx.factor).to(gradient.dtype), None


def _denominator(scores: Tensor, target: Tensor, weight: Tensor | None, ignored: int) -> Tensor:
    if target.is_floating_point():  # probabilities, whose mean is over the positions
        return scores.new_full((), scores.numel() // scores.shape[1], dtype=torch.float32)
    counted = target != ignored
    terms = counted if weight is None else weight.detach()[target.long() * counted] * counted
    return terms.sum(dtype=torch.float32)


def _frames_in_loss() -> Iterator[tuple[str, FrameType]]:
    """The frames between this call and the launcher's call of the loss, each with its module."""
    for frame, _ in traceback.walk_stack(sys._getframe()):  # noqa: SLF001
        if (module := frame.f_globals.get("__name__", "")).startswith(DRIVERS):
            return
        yield module, frame


def _site() -> Site:
    return tuple(
        (module, frame.f_code.co_name, frame.f_lineno)
        for module, frame in _frames_in_loss()
        if not module.startswith(("torch.", "launcher.")) or module.startswith("launcher.recipes")
    )


def _is_in_autograd_function() -> bool:
    """Its backward pass computes the gradient without the factor."""
    modules = (module for module, _ in _frames_in_loss())
    return not torch.is_grad_enabled() and "torch.autograd.function" in modules
