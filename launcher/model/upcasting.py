"""Run a half-precision model in fp32 for one pass, without an fp32 copy of its weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from launcher.base.callers import is_engine_calling
from launcher.base.nested import map_tensors
from launcher.distributed.torch_internals.dispatch import (
    TorchDispatchMode,
    without_torch_function,
    written_arguments,
)

_HALF = (torch.float16, torch.bfloat16)
_PRODUCTS = ("mm", "addmm", "bmm", "baddbmm", "mv", "addmv", "convolution")


@contextmanager
def upcasting() -> Iterator[None]:
    """Without autocast's cache, which would keep each weight's copy until the end of the pass."""
    was_caching = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        with _UpcastMode():
            yield
    finally:
        torch.set_autocast_cache_enabled(was_caching)


class _UpcastMode(TorchDispatchMode):
    """Gives each operation fp32 copies of its half-precision inputs, and undoes casts to half.

    Views, writes in place and an engine's own work on its shards are left as they are.
    """

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with without_torch_function():
            is_product = func.overloadpacket.__name__ in _PRODUCTS  # which only a model computes
            is_kept = (
                func.is_view or written_arguments(func, args, kwargs) or func.namespace != "aten"
            )
            if is_kept or (not is_product and is_engine_calling()):
                return func(*args, **kwargs)
            if kwargs.get("dtype") in _HALF:
                kwargs = {**kwargs, "dtype": torch.float32}
            return func(*map_tensors(_upcast, args), **map_tensors(_upcast, kwargs))


def _upcast(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in _HALF else tensor
