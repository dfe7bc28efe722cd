"""Walk the autograd graph of a loss, to find its unused parameters and its compute dtype."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from launcher.distributed.torch_internals.autograd import (
    AccumulateGrad,
    is_sparse_lookup,
    output_dtypes,
)


def graph_nodes(loss: Tensor) -> Iterator[Any]:
    """Yield each autograd node that `loss.backward()` would run."""
    pending: list[Any] = [loss.grad_fn] if loss.grad_fn else []
    seen = set(pending)
    while pending:
        node = pending.pop()
        yield node
        for following, _ in node.next_functions:
            if following is not None and following not in seen:
                seen.add(following)
                pending.append(following)


def leaves(loss: Tensor) -> list[Tensor]:
    """Return the leaf tensors that get a gradient from `loss`."""
    return [node.variable for node in graph_nodes(loss) if type(node) is AccumulateGrad]


def silenced(term: Tensor, sparing: Iterable[Tensor]) -> Tensor:
    """Return a zero that still runs the backward pass of `term`, with all-zero gradients.

    Multiplying by 0 is not enough, since 0 * NaN is NaN. Nodes that `term` shares with the tensors
    in `sparing` are left as they are.
    """
    shared = {node for tensor in sparing for node in graph_nodes(tensor)}
    for node in graph_nodes(term):
        if node not in shared and type(node) is not AccumulateGrad:
            node.register_hook(lambda gradients, _: tuple(map(zeros_for, gradients)))
    return term.nan_to_num() * 0


def zeros_for(gradient: Tensor | None) -> Tensor | None:
    return None if gradient is None else torch.zeros_like(gradient)


def has_sparse_gradient(loss: Tensor) -> bool:
    return any(map(is_sparse_lookup, graph_nodes(loss)))


def unused(loss: Tensor, parameters: Mapping[str, Tensor]) -> list[str]:
    """List the parameters that get no gradient from `loss`. Engines must know before backward."""
    used = {id(leaf) for leaf in leaves(loss) if leaf.requires_grad}
    return [name for name, parameter in parameters.items() if id(parameter) not in used]


def observed_dtype(loss: Tensor) -> torch.dtype:
    """The narrowest floating-point type that the forward pass behind `loss` computed in."""
    dtypes = {loss.dtype}
    for node in graph_nodes(loss):
        if not hasattr(node, "variable"):
            dtypes.update(output_dtypes(node))
        if type(node).__name__ == "CompiledFunctionBackward":  # a whole graph in one node
            dtypes.update(tensor.dtype for tensor in node.saved_tensors)
    return min((d for d in dtypes if d.is_floating_point), key=lambda d: (d.itemsize, str(d)))
