"""Find and map the tensors in nested containers, such as a batch or a model's output.

torch's pytree does not fit. It treats unregistered types as leaves, so it would miss the tensors in
dataclasses, `SimpleNamespace`, subclasses of dict and list, and transformers' `BatchEncoding`. It
would also move a `PackedSequence`'s batch sizes off the CPU, and it is several times slower on the
small containers of each step.
"""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from types import SimpleNamespace
from typing import Any

from torch import Tensor
from torch.nn.utils.rnn import PackedSequence


def map_tensors(
    function: Callable[[Tensor], Any], value: Any, other: Callable[[Any], Any] | None = None
) -> Any:
    """A copy of the containers in `value`, with `function` applied to each tensor.

    `other` is applied to every leaf that is not a tensor.
    """

    def visit(item: Any) -> Any:
        if isinstance(item, Tensor):
            return function(item)
        if isinstance(item, PackedSequence):  # its batch sizes must stay on the CPU
            data, sizes, *orders = item
            return PackedSequence(visit(data), sizes, *map(visit, orders))
        return map_members(visit, item, other)

    return visit(value)


def map_members(
    function: Callable[[Any], Any], item: Any, other: Callable[[Any], Any] | None = None
) -> Any:
    """A copy of a container, with `function` applied to each of its own members.

    Anything else is given to `other`, or comes back as it is.
    """
    if isinstance(item, tuple) and hasattr(item, "_fields"):
        return type(item)(*map(function, item))
    if isinstance(item, list | tuple):
        return type(item)([function(member) for member in item])
    if isinstance(item, MutableMapping):
        result = copy.copy(item)
        for key, member in item.items():
            result[key] = function(member)
        return result
    if isinstance(item, Mapping):
        return {key: function(member) for key, member in item.items()}
    if names := member_names(item):
        result = copy.copy(item)
        for name in names:
            object.__setattr__(result, name, function(getattr(item, name)))  # frozen ones too
        return result
    return other(item) if other else item


def members_of(item: Any) -> list[Any] | None:
    """A container's own members, or None if it is no container."""
    members: list[Any] = []
    is_other = map_members(members.append, item, lambda _: members) is members
    return None if is_other else members


def member_names(item: Any) -> list[str]:
    """Those of a named tuple, a namespace or a dataclass. Anything else has none."""
    if isinstance(item, tuple):
        return list(getattr(item, "_fields", ()))
    if isinstance(item, SimpleNamespace):
        return list(vars(item))
    if dataclasses.is_dataclass(item) and not isinstance(item, type):
        return [field.name for field in dataclasses.fields(item)]
    return []


def tensors_in(value: Any) -> list[Tensor]:
    found: list[Tensor] = []
    map_tensors(found.append, value)
    return found


def flat_tensors(value: Any) -> list[Tensor]:
    """The tensors in lists, tuples and dictionaries. Unlike `tensors_in`, it builds nothing."""
    if isinstance(value, Tensor):
        return [value]
    members = value.values() if isinstance(value, dict) else value
    is_container = isinstance(value, dict | list | tuple)
    return [tensor for member in members for tensor in flat_tensors(member)] if is_container else []
