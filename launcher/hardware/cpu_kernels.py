"""Run half-precision products on fp32 copies, and round the result to half precision.

That is what half-precision hardware computes (half inputs, fp32 sums, one rounding), and about ten
times as fast as torch's fallback on a processor without the instructions.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten
_ATTENTION_BACKWARD = aten._scaled_dot_product_flash_attention_for_cpu_backward.default

# Operation -> the position of a result that it returns in fp32 whatever its inputs.
_WIDENED = {
    aten.mm.default: None,
    aten.addmm.default: None,
    aten.bmm.default: None,
    aten.baddbmm.default: None,
    aten.convolution.default: None,
    aten.convolution_backward.default: None,
    aten._scaled_dot_product_flash_attention_for_cpu.default: 1,  # the log-sum-exp
    _ATTENTION_BACKWARD: None,
}


@cache
def has_fast_kernels(dtype: torch.dtype) -> bool:
    if dtype == torch.float32:
        return True
    if not torch.backends.mkldnn.is_available():
        return False
    if dtype == torch.float16:
        return bool(torch.ops.mkldnn._is_mkldnn_fp16_supported())
    return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())


class WidenedKernels(TorchDispatchMode):
    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.dtype = dtype

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        # Gemini's parameters would take each call made here for a new use of themselves.
        with torch._C.DisableTorchFunction():
            if func in _WIDENED and args[0].dtype == self.dtype:
                return _widened(func, args, kwargs or {}, _WIDENED[func])
            return func(*args, **kwargs or {})


@contextmanager
def widened_attention() -> Iterator[None]:
    """Without AMX, attention's backward pass is slow in bf16 even where products are fast.

    Replacing that one kernel costs other operations nothing, and reaches compiled code too.
    """
    if not hasattr(torch.library, "get_kernel") or torch.cpu._is_amx_tile_supported():
        yield
        return
    original = torch.library.get_kernel(_ATTENTION_BACKWARD, "CPU")

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        call = partial(original.call_boxed, keys)
        is_bf16 = args[0].dtype == torch.bfloat16
        return _widened(call, args, kwargs) if is_bf16 else call(*args, **kwargs)

    with torch.library._scoped_library("aten", "IMPL") as library:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that a kernel is being replaced
            library.impl(_ATTENTION_BACKWARD, kernel, "CPU", with_keyset=True)
        yield


def _widened(
    function: Callable[..., Any], args: Any, kwargs: dict[str, Any], stays_wide: int | None = None
) -> Any:
    dtype = args[0].dtype

    def widen(value: Any) -> Any:
        return value.float() if isinstance(value, torch.Tensor) and value.dtype == dtype else value

    result = function(*map(widen, args), **{key: widen(value) for key, value in kwargs.items()})
    if isinstance(result, torch.Tensor):
        return result.to(dtype)
    return tuple(
        item if item is None or position == stays_wide else item.to(dtype)
        for position, item in enumerate(result)
    )
