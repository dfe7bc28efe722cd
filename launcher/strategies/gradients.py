"""What strategies need to know about gradients."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from launcher.base.errors import Failure, some

_ROW = 1 << 12
_LONG = 1 << 16


def sum_of_squares(gradients: Sequence[Tensor], device: torch.device) -> Tensor:
    """The squared norm of all the tensors together, summed in fp32."""
    short = []
    for gradient in gradients:
        # torch's CPU norm keeps one running sum, which ends 0.4% off on 50 million elements, so
        # the result would depend on how the gradient is sharded. Short rows keep it accurate.
        if gradient.numel() > _LONG and gradient.is_cpu:
            flat = gradient.reshape(-1)
            cut = len(flat) - len(flat) % _ROW
            rows = torch.linalg.vector_norm(flat[:cut].view(-1, _ROW), dim=1, dtype=torch.float32)
            short += [rows, flat[cut:]]
        else:
            short.append(gradient)
    if not short:
        return torch.zeros((), device=device)
    norms = torch.stack(torch._foreach_norm(short, 2, dtype=torch.float32))
    return torch.dot(norms, norms)


def graph_nodes(loss: Tensor) -> Iterator[Any]:
    """Each step of the backward pass that `loss` would run."""
    pending: list[Any] = [loss.grad_fn] if loss.grad_fn else []
    seen = set(pending)
    while pending:
        node = pending.pop()
        yield node
        for following, _ in node.next_functions:
            if following is not None and following not in seen:
                seen.add(following)
                pending.append(following)


def unused(loss: Tensor, parameters: Mapping[str, Tensor]) -> list[str]:
    """The parameters that `loss` gives no gradient.

    Asking before the backward pass lets a rank name them, where an engine would hang in a
    collective, mix up its buckets, or apply weight decay to them.
    """
    leaf: Any = torch._C._functions.AccumulateGrad  # type: ignore[attr-defined]
    used = {id(node.variable) for node in graph_nodes(loss) if type(node) is leaf}
    return [name for name, parameter in parameters.items() if id(parameter) not in used]


def unused_error(names: list[str], fix: str) -> Failure:
    return Failure(
        f"no gradient reaches {some(names)} in a micro-batch, and this strategy cannot leave "
        f"such parameters alone as torch does.\nFreeze them with requires_grad_(False), or {fix}."
        "\nIf the model checkpoints its own activations, it must pass use_reentrant=False."
    )
