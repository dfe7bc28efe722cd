"""Unscale and clip gradients for `TrainStep`, in as few passes over memory as possible."""

import torch
from torch.optim import Optimizer

from launcher.distributed.torch_internals.tensors import foreach_clamp_, foreach_mul_
from launcher.optim.factory import FUSABLE


def divide_gradients(optimizer: Optimizer, divisor: float, max_value: float | None) -> None:
    """Divide the gradients that an optimizer is about to step with, and clamp their elements."""
    if max_value is None and _is_fused_adam(optimizer):
        # The fused kernel divides as it reads the gradient, which saves a pass over memory.
        optimizer.grad_scale = torch.scalar_tensor(divisor)  # type: ignore[attr-defined]
        return
    grads = [p.grad for g in optimizer.param_groups for p in g["params"] if p.grad is not None]
    if grads and divisor != 1.0:
        _divide(grads, divisor)
    if grads and max_value is not None:
        foreach_clamp_(grads, max_value)


def _is_fused_adam(optimizer: Optimizer) -> bool:
    groups = optimizer.param_groups
    if type(optimizer) not in FUSABLE or not all(group["fused"] for group in groups):
        return False
    # Gaudi's fused kernel is not known to honour `grad_scale`.
    return all(p.device.type != "hpu" for group in groups for p in group["params"][:1])


def _divide(gradients: list[torch.Tensor], divisor: float) -> None:
    if gradients[0].dtype == torch.float32:
        foreach_mul_(gradients, 1 / divisor)
    else:  # on the CPU, the foreach kernel would round the factor to half precision first
        for gradient in gradients:
            gradient.mul_(1 / divisor)
