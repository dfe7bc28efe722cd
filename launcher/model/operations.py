"""Classify `__torch_function__` calls by whether they read a tensor's values or only metadata.

The guards that detect the use of a sharded parameter rely on this.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from launcher.base.nested import flat_tensors

_VALUE_PROPERTIES = {"T", "mT", "H", "mH", "real", "data"}
_SHAPE = {"shape", "ndim", "size", "dim", "numel", "nelement", "ndimension", "__len__"}
_NO_VALUES = {
    *("is_floating_point", "is_complex", "is_contiguous", "element_size", "get_device", "type"),
    *("stride", "storage_offset", "data_ptr", "untyped_storage", "requires_grad_", "__hash__"),
    *("register_hook", "register_post_accumulate_grad_hook", "new", "__dir__"),
}
_IN_PLACE_OPERATORS = {"__setitem__", "__idiv__", "__ipow__", "__imod__", "__ifloordiv__"}
_TAKE_ONLY_A_TYPE = {"to", "type_as"}  # from their second argument


def operation_name(func: Any) -> str:
    """A function's name. For the getter or the setter of a property, it is the property's."""
    name = getattr(func, "__name__", "")
    return str(func.__self__.__name__ if name in ("__get__", "__set__") else name)


def reads_shape(func: Any) -> bool:
    return operation_name(func) in _SHAPE


def makes_alias(func: Any) -> bool:
    return operation_name(func) in ("data", "detach")


def is_in_place(func: Any) -> bool:
    """Whether it writes to its first argument. `+=` and its like mostly arrive as `add_`."""
    name = operation_name(func)
    return name in _IN_PLACE_OPERATORS or (name.endswith("_") and not name.endswith("__"))


def reads_values(func: Any) -> bool:
    name = operation_name(func)
    if getattr(func, "__name__", "") in ("__get__", "__set__"):
        return name in _VALUE_PROPERTIES
    return not (name in _SHAPE or name in _NO_VALUES or name.startswith("new_"))


def read_tensors(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Tensor]:
    """The arguments whose values a call uses, as opposed to their shapes, dtypes or devices."""
    if not reads_values(func):
        return []
    return flat_tensors(args[0] if operation_name(func) in _TAKE_ONLY_A_TYPE else [args, kwargs])
