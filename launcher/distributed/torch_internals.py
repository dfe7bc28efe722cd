"""Every use of torch's private names. pyproject.toml has the oldest torch that they work on."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn
from torch._C._distributed_c10d import GradBucket as GradBucket
from torch._C._distributed_c10d import HashStore as HashStore
from torch._C._distributed_c10d import TCPStore as TCPStore
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode

# Operations on many tensors at once

foreach_mul_ = torch._foreach_mul_


def foreach_norm(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """Each tensor's L2 norm, in fp32."""
    return torch._foreach_norm(list(tensors), 2, dtype=torch.float32)


def foreach_clamp_(tensors: list[Tensor], limit: float) -> None:
    torch._foreach_clamp_min_(tensors, -limit)
    torch._foreach_clamp_max_(tensors, limit)


# Tensors and autograd

AccumulateGrad: Any = torch._C._functions.AccumulateGrad  # type: ignore[attr-defined]


def version(tensor: Tensor) -> int:
    """A number that grows with each write to the tensor in place."""
    return tensor._version


def is_view(tensor: Tensor) -> bool:
    return tensor._is_view()


def local_part(tensor: Tensor) -> Tensor:
    """This rank's part of a DTensor, or any other tensor as it is, without its history."""
    local: Tensor = getattr(tensor, "_local_tensor", tensor)
    return local.detach()


def output_dtypes(node: Any) -> list[torch.dtype]:
    """The dtypes of what the forward operation behind an autograd node gave."""
    return [output.dtype for output in node._input_metadata]


def without_torch_function() -> AbstractContextManager[Any]:
    context: AbstractContextManager[Any] = torch._C.DisableTorchFunction()
    return context


# Modules


def buffer_slots(module: nn.Module) -> dict[str, Tensor | None]:
    """The module's own, live dictionary of buffers."""
    return module._buffers


def is_persistent(module: nn.Module, buffer: str) -> bool:
    return buffer not in module._non_persistent_buffers_set


# CPU kernels

CPU_ATTENTION = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
CPU_ATTENTION_BACKWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default


def mkldnn_supports(dtype: torch.dtype) -> bool:
    if dtype == torch.float16:
        return bool(torch.ops.mkldnn._is_mkldnn_fp16_supported())
    return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())


def cpu_has_amx() -> bool:
    return torch.cpu._is_amx_tile_supported()


def temporary_kernels(namespace: str) -> AbstractContextManager[torch.library.Library]:
    """A library whose kernels are unregistered as the context ends."""
    return torch.library._scoped_library(namespace, "IMPL")
