from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from launcher.hardware.base import Hardware

aten = torch.ops.aten

# Operation -> the position of a result that it returns in fp32 whatever its inputs.
_WIDENED = {
    aten.mm.default: None,
    aten.addmm.default: None,
    aten.bmm.default: None,
    aten.baddbmm.default: None,
    aten.convolution.default: None,
    aten.convolution_backward.default: None,
    aten._scaled_dot_product_flash_attention_for_cpu.default: 1,  # the log-sum-exp
    aten._scaled_dot_product_flash_attention_for_cpu_backward.default: None,
}


class CPU(Hardware):
    def compute_context(self, dtype: torch.dtype) -> AbstractContextManager[Any]:
        return nullcontext() if _has_fast_kernels(dtype) else _WidenedKernels(dtype)


@cache
def _has_fast_kernels(dtype: torch.dtype) -> bool:
    if dtype == torch.float32:
        return True
    if not torch.backends.mkldnn.is_available():
        return False
    if dtype == torch.float16:
        return bool(torch.ops.mkldnn._is_mkldnn_fp16_supported())
    return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())


class _WidenedKernels(TorchDispatchMode):
    """Run half-precision products on fp32 copies, and round the result to half precision.

    That is what half-precision hardware computes (half inputs, fp32 sums, one rounding), and
    about ten times as fast as torch's fallback on a processor without the instructions.
    """

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.dtype = dtype

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        # Gemini's parameters would take each call made here for a new use of themselves.
        with torch._C.DisableTorchFunction():
            if func not in _WIDENED or args[0].dtype != self.dtype:
                return func(*args, **kwargs)
            result = func(*map(self._widen, args), **{k: self._widen(v) for k, v in kwargs.items()})
            if isinstance(result, torch.Tensor):
                return result.to(self.dtype)
            return tuple(
                item if item is None or position == _WIDENED[func] else item.to(self.dtype)
                for position, item in enumerate(result)
            )

    def _widen(self, value: Any) -> Any:
        is_half = isinstance(value, torch.Tensor) and value.dtype == self.dtype
        return value.float() if is_half else value
