"""A linear head and a function of its logits, computed a few tokens at a time.

With a large vocabulary, the logits are most of a pass's memory. Here each chunk's are freed before
the next chunk's are made. Their gradient is taken at once, while they exist, so that the backward
pass only has to scale it. Where that is not possible, the backward pass computes them again.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

Score = Callable[[Tensor, slice], Tensor]
"""Takes the logits of a slice of the tokens, and that slice. It gives a row of numbers for each
token, from that token's logits alone. Only the first column is differentiated."""

ELEMENTS = {"cpu": 1 << 21, "accelerator": 1 << 26}  # of a chunk's logits
_FEWEST_TOKENS = 32


def compute_dtype(weight: Tensor) -> torch.dtype:
    kind = weight.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else weight.dtype


def scores_in_chunks(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, score: Score, is_summed: bool
) -> Tensor:
    """`score(linear(hidden, weight, bias))`.

    `is_summed` promises that all tokens' scores get the same gradient, as those in a mean do.
    """
    apply: Callable[..., Tensor] = _Chunked.apply
    return apply(hidden, weight, bias, score, is_summed, torch.is_grad_enabled())


class _Chunked(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        score: Score,
        is_summed: bool,
        has_gradients: bool,
    ) -> Tensor:
        ctx.score, ctx.dtype = score, compute_dtype(weight)
        wanted = [has_gradients and needed for needed in ctx.needs_input_grad[:3]]
        # The head's own gradients are sums over the tokens, so each token's factor must be known.
        # In fp16 it always must, since it holds the loss scale that keeps them from underflowing.
        ctx.is_early = ctx.dtype != torch.float16 and (is_summed or not any(wanted[1:]))
        now = wanted if ctx.is_early else [False] * 3
        table, gradients = _run(hidden, weight, bias, score, ctx.dtype, now, None)
        ctx.save_for_backward(*gradients if ctx.is_early else (hidden, weight, bias))
        return table

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        factors = upstream[:, 0]
        if ctx.is_early:
            of_hidden, *of_head = ctx.saved_tensors
            gradients = [None if of_hidden is None else of_hidden * factors[:, None]]
            gradients += [None if each is None else each * factors[:1].sum() for each in of_head]
        else:
            hidden, weight, bias = ctx.saved_tensors
            wanted = ctx.needs_input_grad[:3]
            _, gradients = _run(hidden, weight, bias, ctx.score, ctx.dtype, wanted, factors)
        return *gradients, None, None, None


def _run(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    score: Score,
    dtype: torch.dtype,
    wanted: list[bool],
    factors: Tensor | None,
) -> tuple[Tensor, list[Tensor | None]]:
    """The scores, and the `wanted` gradients of their sum, in fp32, with each token's factor."""
    of_hidden, of_weight, of_bias = gradients = [
        torch.zeros_like(tensor, dtype=torch.float32) if is_wanted and tensor is not None else None
        for tensor, is_wanted in zip((hidden, weight, bias), wanted, strict=True)
    ]
    hidden, weight = hidden.detach().to(dtype), weight.detach().to(dtype)
    bias = None if bias is None else bias.detach().to(dtype)
    elements = ELEMENTS["cpu" if hidden.device.type == "cpu" else "accelerator"]
    # Each chunk reads the whole weight, so it must not be much smaller than that.
    size = max(_FEWEST_TOKENS, elements // len(weight), weight.shape[1] // 4)
    scores = None  # one tensor, since small ones between the chunks would fragment the heap
    for start in range(0, max(1, len(hidden)), size):
        rows = slice(start, start + size)
        logits = functional.linear(hidden[rows], weight, bias)
        with torch.set_grad_enabled(any(wanted)):
            table = score(logits.requires_grad_(any(wanted)), rows)
            total = (table[:, 0] if factors is None else table[:, 0] * factors[rows]).sum()
        if scores is None:
            scores = table.new_empty(len(hidden), table.shape[1])
        scores[rows] = table.detach()
        if not any(wanted):
            continue
        (slope,) = torch.autograd.grad(total, logits)
        del logits, table, total
        if of_hidden is not None:
            of_hidden[rows] = slope @ weight
        if of_weight is not None and slope.dtype == of_weight.dtype:
            of_weight.addmm_(slope.T, hidden[rows])
        elif of_weight is not None:
            of_weight += slope.T @ hidden[rows]
        if of_bias is not None:
            of_bias += slope.sum(0, dtype=torch.float32)
    assert scores is not None
    return scores, gradients
