"""Tensors: their memory, their versions, their subclasses, and operations on many at once."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from launcher.distributed.torch_internals.dispatch import without_torch_function

foreach_mul_ = torch._foreach_mul_
foreach_lerp_ = torch._foreach_lerp_


def foreach_norm(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """Each tensor's L2 norm, in fp32."""
    return torch._foreach_norm(list(tensors), 2, dtype=torch.float32)


def foreach_clamp_(tensors: list[Tensor], limit: float) -> None:
    torch._foreach_clamp_min_(tensors, -limit)
    torch._foreach_clamp_max_(tensors, limit)


RAW_DATA: Any = vars(torch._C.TensorBase)["data"]  # the descriptor behind `Tensor.data`


version: Callable[[Tensor], int] = attrgetter("_version")
"""A number that grows with each write to a tensor in place."""


def is_view(tensor: Tensor) -> bool:
    return tensor._is_view()


def is_same_memory(first: Tensor, second: Tensor) -> bool:
    with without_torch_function():
        is_alike = (first.dtype, first.device) == (second.dtype, second.device)
        return is_alike and first.is_set_to(second)


def shares_storage(tensor: Tensor) -> bool:
    """Whether another tensor that is alive has the same memory."""
    storage = getattr(
        tensor, "_local_tensor", tensor
    ).untyped_storage()  # which counts as a user too
    return bool(torch._C._storage_Use_Count(storage._cdata) > 2)


def storage_id(tensor: Tensor) -> int:
    """The same for tensors that share memory. Asking for its address would count as a write."""
    is_dense = tensor.layout == torch.strided and not is_wrapper(type(tensor))
    return int(tensor.untyped_storage()._cdata) if is_dense else id(tensor)


def is_freed(tensor: Tensor) -> bool:
    """Whether an engine has freed a tensor's storage. The tensor keeps its shape."""
    is_dense = (
        tensor.layout == torch.strided
        and not torch._C._functorch.is_functorch_wrapped_tensor(tensor)
    )
    return is_dense and tensor.numel() > 0 and not tensor.untyped_storage().size()


def lazy_clone(tensor: Tensor) -> Tensor | None:
    """A copy that shares its memory until either is written to. None if the tensor can have none.

    Memory that another library was given or has lent cannot be resized, and is written unseen.
    """
    is_plain = type(tensor) is Tensor and tensor.layout == torch.strided
    if is_plain and (tensor.is_cpu or tensor.is_cuda) and tensor.untyped_storage().resizable():
        with suppress(RuntimeError):  # such as for shared memory
            return torch._lazy_clone(tensor.detach())
    return None


def is_unwritten(tensor: Tensor) -> bool:
    """Whether nothing has asked to write to a tensor's memory since its `lazy_clone`."""
    return bool(torch._C._is_cow_tensor(tensor))  # type: ignore[attr-defined]


def is_dtensor(tensor: Tensor) -> bool:
    return hasattr(tensor, "_local_tensor")


def is_wrapper(kind: type) -> bool:
    """Whether tensors of a class hold others, as DTensor's and torchao's do."""
    return hasattr(kind, "__tensor_flatten__")


def local_part(tensor: Tensor) -> Tensor:
    """This rank's part of a DTensor, or any other tensor as it is, without its history."""
    local: Tensor = getattr(tensor, "_local_tensor", tensor)
    return local.detach()


TENSOR_BUILDERS: dict[tuple[str, str], Callable[..., Any]] = {
    **{
        ("torch._utils", name): getattr(torch._utils, name)
        for name in ("_rebuild_tensor_v2", "_rebuild_tensor_v3", "_rebuild_parameter")
    },
    ("torch", "Size"): torch.Size,
}
"""The functions that a file of `torch.save` names to build its tensors, by module and name."""
