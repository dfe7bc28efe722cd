"""BatchNorm with the statistics of the global batch, where each rank holds a part of it.

torch's SyncBatchNorm needs a GPU, replaces the module, counts filler batches and has no second
derivative. This replaces only the layer's call of `batch_norm`, so subclasses keep their own code.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from types import MethodType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from launcher.distributed.torch_internals.modules import is_batch_norm, local_batch_norm
from launcher.distributed.world import World

_current = SimpleNamespace(batch_norm=None)


def prepare_batch_norms(model: nn.Module) -> dict[str, nn.Module]:
    """Let the contexts of this file reach the model's BatchNorm layers. Returns those by name."""
    layers = {name: module for name, module in model.named_modules() if is_batch_norm(module)}
    for layer in layers.values():
        is_torchs_sync = type(layer).forward is nn.SyncBatchNorm.forward
        local = MethodType(local_batch_norm, layer) if is_torchs_sync else layer.forward
        layer.forward = partial(_forward, layer.forward, local)
    return layers


def uses_batch_statistics(layer: nn.Module) -> bool:
    return layer.training or layer.running_mean is None


def global_statistics(data: World, *, is_filler: bool) -> AbstractContextManager[None]:
    """Meanwhile, the statistics are over all ranks' samples. Each must call the same layers."""
    return _replacing(partial(_synchronised, data, is_filler))


def no_statistics() -> AbstractContextManager[None]:
    """Meanwhile, a layer that would couple the samples of a batch only scales and shifts them."""
    return _replacing(_uncoupled)


@contextmanager
def _replacing(batch_norm: Callable[..., Tensor]) -> Iterator[None]:
    """The outermost of these contexts decides."""
    before = _current.batch_norm
    _current.batch_norm = before or batch_norm
    try:
        yield
    finally:
        _current.batch_norm = before


def _forward(own: Callable[..., Any], local: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if _current.batch_norm is None:
        return own(*args, **kwargs)
    return _with_replacement(local, *args, **kwargs)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _with_replacement(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with _Replacement():
        return forward(*args, **kwargs)


class _Replacement(TorchFunctionMode):
    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        is_replaced = func is functional.batch_norm and kwargs["training"]
        return (_current.batch_norm if is_replaced else func)(*args, **kwargs)


class _SumOverRanks(torch.autograd.Function):
    """An all-reduce. Every rank uses the sum, so its gradient is an all-reduce as well."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, data: World) -> Tensor:
        ctx.data = data
        return data.sum(tensor.clone(memory_format=torch.contiguous_format))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _sum_over_ranks(gradient, ctx.data), None


_sum_over_ranks: Callable[[Tensor, World], Tensor] = _SumOverRanks.apply


def _synchronised(
    data: World,
    is_filler: bool,
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    *,
    weight: Tensor | None,
    bias: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> Tensor:
    """One all-reduce in each direction. Only the input is saved, as by torch's own kernel."""
    values, others = input.float(), [0, *range(2, input.ndim)]
    own_count = 0 if is_filler else input.numel() // input.shape[1]
    if input.numel():
        variance, mean = torch.var_mean(values, others, correction=0)
    else:
        variance = mean = values.sum(others)

    # In fp64, the variance survives being the difference of two large numbers.
    wide = torch.float32 if input.device.type == "hpu" else torch.float64
    mean = mean.to(wide)
    moments = torch.stack([torch.ones_like(mean), mean, variance + mean.square()])
    count, total, squares = _sum_over_ranks(own_count * moments, data)
    count = count.detach().clamp(min=1)  # in a pass that only warms up, all ranks have fillers
    mean = total / count
    variance = (squares / count - mean.square()).clamp(min=0)

    if running_mean is not None and running_var is not None:
        with torch.no_grad():
            unbiased = variance * count / (count - 1).clamp(min=1)
            running_mean.lerp_(mean.to(running_mean.dtype), momentum)
            running_var.lerp_(unbiased.to(running_var.dtype), momentum)

    scale = (variance + eps).rsqrt() * (1 if weight is None else weight)
    shift = (0 if bias is None else bias) - mean * scale
    shape = [-1, *[1] * (input.ndim - 2)]
    shift, scale = (each.float().view(shape) for each in (shift, scale))
    return torch.addcmul(shift, values, scale).to(input.dtype)


def _uncoupled(input: Tensor, *_: Any, weight: Any, bias: Any, **__: Any) -> Tensor:
    zeros = input.new_zeros(input.shape[1])
    return functional.batch_norm(input, zeros, zeros + 1, weight, bias)
