"""Tracing, by torch.compile or on fake tensors that take no memory."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn
from torch._C._distributed_c10d import HashStore

READ_SCALAR = torch.ops.aten._local_scalar_dense.default  # behind `item` and `bool`


def fake_tensors() -> Any:
    """A mode in which new tensors have a shape, a dtype and a device, but no values."""
    from torch._subclasses.fake_tensor import FakeTensorMode

    return FakeTensorMode(allow_non_fake_inputs=True)


def is_fake(tensor: Tensor) -> bool:
    return hasattr(getattr(tensor, "_local_tensor", tensor), "fake_mode")


def swap_in_place(tensor: Tensor, new: Tensor) -> None:
    """Turn a tensor into `new` in place, as `swap_tensors` would if it took fake tensors."""
    is_parameter = isinstance(tensor, nn.Parameter)
    new = nn.Parameter(new.detach(), tensor.requires_grad) if is_parameter else new.detach()
    tensor.__class__, new.__class__ = new.__class__, tensor.__class__
    tensor.__dict__, new.__dict__ = new.__dict__, tensor.__dict__
    torch._C._swap_tensor_impl(tensor, new)


def converting_fake_modules() -> AbstractContextManager[Any]:
    """Lets `Module.to` and the like work on fake tensors, which torch would try in vain to swap."""
    from unittest.mock import patch

    @torch.no_grad()
    def apply(model: nn.Module, convert: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        for module in model.modules() if recurse else [model]:
            for old in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
                if (new := convert(old)) is not old:
                    swap_in_place(old, new)
        return model

    return patch.object(nn.Module, "_apply", apply)


def outside_tracing() -> AbstractContextManager[Any]:
    """Turn dispatch modes off, to make real tensors even while `estimate` traces on fake ones."""
    context: AbstractContextManager[Any] = torch.utils._python_dispatch._disable_current_modes()
    return context


def is_inferring_shapes(own_mode: Any) -> bool:
    """Whether DTensor is trying an operation out on fake tensors of its own."""
    return torch._guards.active_fake_mode() not in (None, own_mode)


def init_fake_process_group(rank: int, size: int) -> None:
    """Start a process group of any size in this process alone. Its collectives do nothing."""
    import torch.testing._internal.distributed.fake_pg  # which registers the backend

    torch.distributed.init_process_group("fake", store=HashStore(), rank=rank, world_size=size)


def is_being_traced() -> bool:
    """Whether torch.compile is running operations only to record them, in any of its stages."""
    return torch._guards.TracingContext.try_get() is not None
