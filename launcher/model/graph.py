"""What the autograd graph behind a loss says about the forward pass."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from launcher.distributed.torch_internals import AccumulateGrad, is_sparse_lookup, output_dtypes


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


def leaves(loss: Tensor) -> list[Tensor]:
    """The tensors that `loss` gives a gradient."""
    return [node.variable for node in graph_nodes(loss) if type(node) is AccumulateGrad]


def silenced(term: Tensor, sparing: Iterable[Tensor]) -> Tensor:
    """A zero whose backward pass is that of `term`, with zeros where a factor of 0 could give NaN.

    The steps that it shares with the tensors in `sparing` are left as they are.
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
    """The parameters that `loss` gives no gradient. An engine must know beforehand."""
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
