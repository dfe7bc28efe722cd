"""Run a half-precision model in fp32 for one pass, without an fp32 copy of its weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from launcher.base.callers import is_engine_calling
from launcher.base.nested import flat_tensors, map_tensors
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

    Views, writes in place and an engine's own work on its shards are left as they are. An engine
    may also pass on the model's calls, as Gemini does each that has a weight. Those are known by
    their inputs, which include an activation.
    """

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._activations = WeakIdKeyDictionary()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with without_torch_function():
            if func.namespace != "aten" or written_arguments(func, args, kwargs):
                return func(*args, **kwargs)
            has_activation = any(each in self._activations for each in flat_tensors(args))
            if func.is_view:
                result = func(*args, **kwargs)
                return self._noted(result) if has_activation else result
            is_product = func.overloadpacket.__name__ in _PRODUCTS  # which only a model computes
            if not (has_activation or is_product) and is_engine_calling():
                return func(*args, **kwargs)
            if kwargs.get("dtype") in _HALF:
                kwargs = {**kwargs, "dtype": torch.float32}
            return self._noted(func(*map_tensors(_upcast, args), **map_tensors(_upcast, kwargs)))

    def _noted(self, result: Any) -> Any:
        for tensor in flat_tensors(result):
            self._activations[tensor] = True
        return result


def _upcast(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in _HALF else tensor
