"""The dispatcher: its modes, its operators' schemas, and the CPU's kernels."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode


def written_arguments(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """The arguments that an operator of the dispatcher writes to."""
    return [
        args[place] if place < len(args) else kwargs.get(each.name)
        for place, each in enumerate(operator._schema.arguments)
        if each.alias_info and each.alias_info.is_write
    ]


def argument_of(operator: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """What an operator of the dispatcher is given under a name, or None."""
    names = (each.name for each in operator._schema.arguments)
    return {**dict(zip(names, args, strict=False)), **kwargs}.get(name)


LOSS_KERNELS: dict[str, Any] = vars(torch._C._nn)
"""Where `cross_entropy` and `nll_loss` look their kernels up, on each call."""


def without_torch_function() -> AbstractContextManager[Any]:
    context: AbstractContextManager[Any] = torch._C.DisableTorchFunction()
    return context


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
