"""The tables in which a module keeps its parameters, buffers and hooks."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn


def buffer_slots(module: nn.Module) -> dict[str, Tensor | None]:
    """The module's own, live dictionary of buffers."""
    return module._buffers


@contextmanager
def keeping_slots(model: nn.Module) -> Iterator[None]:
    """Puts back the submodules, parameters and buffers that are replaced meanwhile."""
    held = (each for m in model.modules() for each in (m._modules, m._parameters, m._buffers))
    kept: list[tuple[dict[str, Any], dict[str, Any]]] = [(slots, dict(slots)) for slots in held]
    yield
    for slots, before in kept:
        slots.update({name: value for name, value in before.items() if value is not None})


def parameter_slots(module: nn.Module) -> dict[str, Any]:
    """The module's own, live dictionary of parameters."""
    return module._parameters


@contextmanager
def without_weak_references(model: nn.Module) -> Iterator[None]:
    """Drop an RNN's weak references to its weights, which prevent swapping those in place."""
    recurrent = [module for module in model.modules() if isinstance(module, nn.RNNBase)]
    for module in recurrent:
        module._flat_weight_refs = []
    yield
    for module in recurrent:
        module._init_flat_weights()


def convert_own_state(module: nn.Module, convert: Callable[[Tensor], Tensor]) -> None:
    """Run a module's override of `_apply`, the method behind `to`, if it has one."""
    if type(module)._apply is not nn.Module._apply:
        module._apply(convert)


@contextmanager
def without_sharding_load_hooks(model: nn.Module) -> Iterator[None]:
    """Keep `load_state_dict` from telling FSDP, which expects its own shards in the model."""
    hooks = {module: module._load_state_dict_post_hooks for module in model.modules()}
    for module, own in hooks.items():
        module._load_state_dict_post_hooks = {
            key: hook
            for key, hook in own.items()
            if not getattr(hook, "__module__", "").startswith("torch.distributed.")
        }
    try:
        yield
    finally:
        for module, own in hooks.items():
            module._load_state_dict_post_hooks = own


def has_running_statistics(module: nn.Module) -> bool:
    """Whether it is one of torch's batch or instance normalisations."""
    return isinstance(module, nn.modules.batchnorm._NormBase)


def is_batch_norm(module: nn.Module) -> bool:
    return isinstance(module, nn.modules.batchnorm._BatchNorm)


local_batch_norm = nn.modules.batchnorm._BatchNorm.forward
"""The forward pass of a BatchNorm layer that uses no collective of its own."""


def hook_tables(module: nn.Module) -> list[dict[int, Any]]:
    """The module's own, live dictionaries of the hooks around `forward` and `state_dict`."""
    return [
        *(module._forward_pre_hooks, module._forward_hooks),
        *(module._state_dict_pre_hooks, module._state_dict_hooks),
    ]


def is_persistent(module: nn.Module, buffer: str) -> bool:
    return buffer not in module._non_persistent_buffers_set
