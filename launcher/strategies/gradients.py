"""Helpers for strategies: the gradient's squared norm, and the error for unused parameters."""

from collections import defaultdict
from collections.abc import Sequence
from functools import reduce

import torch
from torch import Tensor

from launcher.base.errors import Failure, some
from launcher.distributed.torch_internals.tensors import foreach_norm

_ROW_LENGTH = 1 << 12
_SPLIT_ABOVE = 1 << 16


def sum_of_squares(gradients: Sequence[Tensor], device: torch.device) -> Tensor:
    """The squared norm of all the tensors together, summed in fp32. Some may be offloaded."""
    by_device: dict[torch.device, list[Tensor]] = defaultdict(list)
    for gradient in gradients:
        # torch's CPU norm keeps one running sum, which ends 0.4% off on 50 million elements, so
        # the result would depend on how the gradient is sharded. Short rows keep it accurate.
        if gradient.numel() > _SPLIT_ABOVE and gradient.is_cpu:
            flat = gradient.reshape(-1)
            cut = len(flat) - len(flat) % _ROW_LENGTH
            rows = torch.linalg.vector_norm(
                flat[:cut].view(-1, _ROW_LENGTH), dim=1, dtype=torch.float32
            )
            by_device[gradient.device] += [rows, flat[cut:]]
        else:
            by_device[gradient.device].append(gradient)
    norms = [torch.stack(list(foreach_norm(tensors))) for tensors in by_device.values()]
    # A CPU scalar can be added to a device's, and the result is on the device.
    squares = [torch.dot(each, each) for each in norms]
    return reduce(torch.add, squares) if squares else torch.zeros((), device=device)


def unused_error(names: list[str], fix: str) -> Failure:
    return Failure(
        f"no gradient reaches {some(names)} in a micro-batch, and this strategy cannot leave "
        "such parameters alone as torch does.\n"
        f"Freeze them in model() with requires_grad_(False), or {fix}.\n"
        "If the model checkpoints its own activations, it must pass use_reentrant=False."
    )
