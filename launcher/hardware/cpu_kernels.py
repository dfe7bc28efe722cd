"""Faster half precision for `CPU`: compute products in fp32, and round the result.

That is what half-precision hardware computes (half inputs, fp32 sums, one rounding), and about ten
times as fast as torch's fallback on a processor without the instructions.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch

from launcher.distributed.torch_internals.dispatch import (
    CPU_ATTENTION,
    CPU_ATTENTION_BACKWARD,
    TorchDispatchMode,
    cpu_has_amx,
    mkldnn_supports,
    temporary_kernels,
    without_torch_function,
)
from launcher.distributed.torch_internals.tensors import is_wrapper

aten = torch.ops.aten
_PRODUCTS = (aten.mm.default, aten.addmm.default, aten.bmm.default, aten.baddbmm.default)

# Operation -> the position of a result that it returns in fp32 whatever its inputs.
_UPCAST_OPERATIONS = {
    **dict.fromkeys(_PRODUCTS),
    aten.convolution.default: None,
    aten.convolution_backward.default: None,
    CPU_ATTENTION: 1,  # the log-sum-exp
    CPU_ATTENTION_BACKWARD: None,
    aten.mkldnn_rnn_layer.default: None,  # an LSTM, which torch cannot run at all otherwise
    aten.mkldnn_rnn_layer_backward.default: None,
}

_are_replaced = False


@cache
def has_fast_kernels(dtype: torch.dtype) -> bool:
    if dtype == torch.float32:
        return True
    return bool(torch.backends.mkldnn.is_available()) and mkldnn_supports(dtype)


class UpcastKernels(TorchDispatchMode):
    """A dispatch mode that computes eager code's `dtype` products in fp32, and rounds them back."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.dtype = dtype

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        # Gemini's parameters would take each call made here for a new use of themselves.
        with without_torch_function():
            if func in _UPCAST_OPERATIONS and any(map(is_wrapper, types)):
                return NotImplemented  # the products of its inner tensors come back here
            if func in _UPCAST_OPERATIONS and args[0].dtype == self.dtype:
                return _call_in_fp32(func, args, kwargs or {}, _UPCAST_OPERATIONS[func])
            return func(*args, **kwargs or {})


@contextmanager
def replaced_kernels() -> Iterator[None]:
    """The same for compiled code, which bypasses dispatch modes, by overriding torch's kernels."""
    global _are_replaced
    # Some torch versions refuse a second override of a kernel.
    if _are_replaced or not hasattr(torch.library, "get_kernel"):
        yield
        return
    slow = {dtype for dtype in (torch.float16, torch.bfloat16) if not has_fast_kernels(dtype)}
    dtypes = dict.fromkeys(_UPCAST_OPERATIONS, slow)
    if not cpu_has_amx():  # then this is slow even where products are fast
        dtypes[CPU_ATTENTION_BACKWARD] = slow | {torch.bfloat16}
    with temporary_kernels("aten") as library:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that a kernel is being replaced
            for operation in filter(dtypes.get, dtypes):
                _replace(library, operation, dtypes[operation])
        _are_replaced = True
        try:
            yield
        finally:
            _are_replaced = False


def _replace(library: torch.library.Library, operation: Any, dtypes: set[torch.dtype]) -> None:
    # Compiled code calls products with `out=`. Eager code does not, and so pays nothing for this.
    overload = operation.overloadpacket.out if operation in _PRODUCTS else operation
    original = torch.library.get_kernel(overload, "CPU")

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        call = partial(original.call_boxed, keys)
        if args[0].dtype not in dtypes:
            return call(*args, **kwargs)
        if (out := kwargs.pop("out", None)) is None:
            return _call_in_fp32(call, args, kwargs, _UPCAST_OPERATIONS[operation])
        result = _call_in_fp32(operation, args, kwargs)
        return out.resize_(result.shape).copy_(result)

    library.impl(overload, kernel, "CPU", with_keyset=True)


def _call_in_fp32(
    function: Callable[..., Any], args: Any, kwargs: dict[str, Any], fp32_result: int | None = None
) -> Any:
    dtype = args[0].dtype

    def upcast(value: Any) -> Any:
        return value.float() if isinstance(value, torch.Tensor) and value.dtype == dtype else value

    result = function(*map(upcast, args), **{key: upcast(value) for key, value in kwargs.items()})
    if isinstance(result, torch.Tensor):
        return result.to(dtype)
    return tuple(
        item.to(dtype) if _is_float(item) and position != fp32_result else item
        for position, item in enumerate(result)
    )


def _is_float(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point()
