"""Count the FLOPs of forward and backward passes as they run, for MFU and for `estimate`."""

import math
from typing import Any

from torch import Tensor

from launcher.distributed.torch_internals.autograd import is_recomputing
from launcher.distributed.torch_internals.dispatch import TorchDispatchMode, without_torch_function
from launcher.distributed.torch_internals.tensors import is_dtensor
from launcher.distributed.torch_internals.tracing import is_being_traced


class FlopCounterMode(TorchDispatchMode):
    """Counts this rank's matmuls, convolutions, RNNs and attention, without changing any of them.

    These are model FLOPs, as MFU defines them: recomputation by activation checkpointing is left
    out, and causal attention counts in full. torch's own counter decomposes operations, and misses
    RNNs and the CPU's attention.
    """

    supports_higher_order_operators = True
    sees_compiled_code = hasattr(TorchDispatchMode, "ignore_compile_internals")

    def __init__(self) -> None:
        from torch.utils.flop_counter import flop_registry

        super().__init__()  # type: ignore[no-untyped-call]
        self.total = 0.0
        self._formulas = flop_registry

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # compiled code stays compiled, and its matmul calls are still seen

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        # Gemini's parameters would treat each call made here as a new use of the parameter.
        with without_torch_function():
            result = func(*args, **kwargs or {})
            if not (is_recomputing() or is_being_traced()):
                self.total += self._count(func, args, kwargs or {}, result)
        return result

    def _count(self, func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> float:
        packet = getattr(func, "overloadpacket", None)
        name = getattr(packet, "__name__", "")
        is_backward = name.endswith("_backward")  # two matmuls for each one in the forward pass
        if name.startswith("_scaled_dot_product"):
            return 2 * _attention(*args[1:4]) if is_backward else _attention(*args[:3])
        if name.startswith(("mkldnn_rnn_layer", "_cudnn_rnn", "miopen_rnn")):
            weights = args[1:3] if isinstance(args[1], Tensor) else args[1]
            products = sum(weight.numel() for weight in weights if weight.ndim == 2)
            return float(2 * math.prod(args[0].shape[:-1]) * products * (1 + is_backward))
        if name == "_grouped_mm":  # a mixture of experts
            return float(2 * args[0].numel() * args[1].shape[-1])
        if packet not in self._formulas:
            return 0
        given = {key: value for key, value in kwargs.items() if key != "out"}
        count: float = self._formulas[packet](*args, **given, out_val=result)
        # A DTensor has the global shape, and this rank computes only its shard.
        return count / result.device_mesh.size() if is_dtensor(result) else count


def _attention(query: Tensor, key: Tensor, value: Tensor) -> float:
    if query.is_nested:
        return 0
    return 2 * math.prod(query.shape[:-1]) * key.shape[-2] * (query.shape[-1] + value.shape[-1])
