"""Autograd's graph, its saved tensors and its hooks."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

AccumulateGrad: Any = torch._C._functions.AccumulateGrad  # type: ignore[attr-defined]


def next_node_number() -> int:
    """Autograd numbers the nodes that a thread makes, in order."""
    return int(torch.autograd._get_sequence_nr())  # type: ignore[attr-defined]


def saved_since(first: int, outputs: Sequence[Tensor]) -> Iterator[Any]:
    """The tensors that torch's operations have saved for backward, from node `first` to `outputs`.

    Each is a `SavedTensor` with `data`, which has no hooks yet.
    """
    pending: list[Any] = [output.grad_fn for output in outputs]
    seen = {None}
    while pending:
        if (node := pending.pop()) in seen or node._sequence_nr() < first:
            continue
        seen.add(node)
        pending += [following for following, _ in node.next_functions]
        for name in _saved_attributes(node.__class__):
            found = getattr(node, name)
            for saved in found if isinstance(found, tuple) else [found]:
                if getattr(saved, "data", None) is not None and saved.unpack_hook is None:
                    yield saved


@cache
def _saved_attributes(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]


def output_dtypes(node: Any) -> list[torch.dtype]:
    """The dtypes of what the forward operation behind an autograd node gave."""
    return [output.dtype for output in node._input_metadata]


def is_sparse_lookup(node: Any) -> bool:
    return bool(getattr(node, "_saved_sparse", False))


def gradient_hooks(tensor: Tensor) -> list[Callable[[Tensor], Tensor | None]]:
    """What `register_hook` has added."""
    return list((tensor._backward_hooks or {}).values())


def accumulation_hooks(tensor: Tensor) -> list[Callable[[Tensor], None]]:
    """What `register_post_accumulate_grad_hook` has added."""
    return list((tensor._post_accumulate_grad_hooks or {}).values())


def gradient_hook_tables(tensor: Tensor) -> list[dict[int, Any]]:
    """The tensor's own, live dictionaries of both those kinds of hook."""
    return list(filter(None, [tensor._backward_hooks, tensor._post_accumulate_grad_hooks]))


def node_hooks(parameter: Tensor) -> list[Any]:
    """The hooks on the autograd node that accumulates a parameter's gradient.

    A node lists none, but it keeps them all in the dictionary that a new hook's handle refers to.
    """
    node: Any = torch.autograd.graph.get_gradient_edge(parameter).node
    hooks = []
    for register in (node.register_prehook, node.register_hook):
        with register(print) as handle:
            hooks += [hook for hook in handle.hooks_dict_ref().values() if hook is not print]
    return hooks


def is_recomputing() -> bool:
    """Whether activation checkpointing is running a forward pass again, inside the backward."""
    return torch.is_grad_enabled() and torch._C._current_graph_task_id() != -1
