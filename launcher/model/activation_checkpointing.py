"""Activation checkpointing whose recomputation sees the same state as the forward pass.

torch's `checkpoint` restores only torch's RNG state. A block may also append to a cache that it is
given, update a buffer that it reads, or draw from Python's or NumPy's generator.
"""

import copy
import random
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, Literal, TypeGuard

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint, noop_context_fn

from launcher.base.errors import Refusal
from launcher.base.nested import flat_tensors
from launcher.distributed.torch_internals.modules import buffer_slots, parameter_slots
from launcher.distributed.torch_internals.tensors import is_dtensor
from launcher.model.kept_products import KeptProducts, compiled_contexts

ContextFactory = Callable[[], AbstractContextManager[Any]]


def checkpoint_activations(
    blocks: list[nn.Module], setting: int | Literal["selective"], context: ContextFactory
) -> None:
    """Make blocks recompute their activations in the backward pass, inside `context`.

    With a number N, every Nth block does. With "selective", all do, but keep their matrix products.
    """
    if not blocks:
        raise Refusal(
            "train.activation_checkpointing needs blocks, and none was found in the model.\n"
            "Keep its layers in an nn.ModuleList, or name them in the recipe's blocks()."
        )
    every, is_selective = (1, True) if isinstance(setting, str) else (setting, False)
    if every > len(blocks):
        raise Refusal(
            f"train.activation_checkpointing={every} takes one block in {every}, and the model has "
            f"only {len(blocks)}.\nUse a lower number, or true for all of them."
        )
    for block in blocks[every - 1 :: every]:
        # Replacing `forward` keeps the parameters' names, which a wrapping module would change.
        block.forward = partial(_checkpointed, block, block.forward, context, is_selective)


def _checkpointed(
    block: nn.Module,
    forward: Callable[..., Any],
    context: ContextFactory,
    is_selective: bool,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if torch.compiler.is_compiling():  # compiled code recomputes from its graph alone
        contexts = compiled_contexts if is_selective else noop_context_fn
        return checkpoint(forward, *args, use_reentrant=False, context_fn=contexts, **kwargs)
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    given, state, is_first = _copy_containers((args, kwargs), {}), _BlockState(block), True
    products = KeptProducts() if is_selective else None

    def run(*inputs: Tensor) -> Any:
        nonlocal is_first
        if is_first:
            is_first = False
            with products.recording() if products else nullcontext():
                return forward(*args, **kwargs)
        with state.restored(), context(), products.replaying() if products else nullcontext():
            old_args, old_kwargs = _copy_containers(given, {})
            return forward(*old_args, **old_kwargs)

    # From the inputs, torch learns which device's generator to save.
    return checkpoint(run, *flat_tensors([args, kwargs]), use_reentrant=False)


class _BlockState:
    """A block's tensors, and Python's and NumPy's RNG states, as of its forward pass."""

    def __init__(self, block: nn.Module) -> None:
        self._generators = random.getstate(), np.random.get_state()
        self._slots: list[tuple[dict[str, Any], str, Tensor]] = []
        self._buffers: list[tuple[dict[str, Any], str, Tensor]] = []
        for module in block.modules():
            slots = parameter_slots(module)  # `functional_call` may have put other weights there
            self._slots += [(slots, key, t) for key, t in slots.items() if _is_plain_tensor(t)]
            slots = buffer_slots(module)
            self._buffers += [
                (slots, k, t.detach().clone()) for k, t in slots.items() if _is_plain_tensor(t)
            ]

    @contextmanager
    def restored(self) -> Iterator[None]:
        """Swap the saved state in for the recomputation, and the current state back afterwards."""
        wanted = [*self._slots, *((slots, key, old.clone()) for slots, key, old in self._buffers)]
        # `get`, because ZeRO gathers a parameter that is looked up with brackets.
        swaps = [(s, k, old, now) for s, k, old in wanted if _is_plain_tensor(now := s.get(k))]
        generators = random.getstate(), np.random.get_state()
        _set_rng_states(*self._generators)
        for slots, key, old, _ in swaps:
            slots[key] = old
        try:
            yield
        finally:
            _set_rng_states(*generators)
            for slots, key, old, now in swaps:
                if now is not old:
                    slots[key] = now


def _is_plain_tensor(tensor: Any) -> TypeGuard[Tensor]:
    return tensor is not None and not is_dtensor(tensor)


def _set_rng_states(python: Any, numpy: Any) -> None:
    random.setstate(python)
    np.random.set_state(numpy)


def _copy_containers(value: Any, seen: dict[int, Any]) -> Any:
    """Copy the containers and plain objects in `value`, but share its tensors and modules."""
    if id(value) in seen:
        return seen[id(value)]
    if type(value) is tuple:
        return tuple(_copy_containers(item, seen) for item in value)
    if isinstance(value, Tensor) or callable(value):
        return value
    if not (isinstance(value, list | dict) or hasattr(value, "__dict__")):
        return value
    result = seen[id(value)] = copy.copy(value)
    if result is value:  # as an enum's member is
        return value
    if isinstance(value, list | dict):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            result[key] = _copy_containers(item, seen)
    for name, item in getattr(value, "__dict__", {}).items():
        vars(result)[name] = _copy_containers(item, seen)
    return result
