"""The gradient of one table of gathered rows, as the passes over a global batch give it."""

import torch
from torch import Tensor

from launcher.distributed.world import World


class GatherGradient:
    """Each pass gives a gradient for all the rows, weighted by its share of the batch.

    If all passes compute the same function of the table, each holds the whole gradient once it is
    divided by that share. Otherwise only their sum is right, and the passes must be repeated.
    """

    def __init__(self, table: Tensor) -> None:
        self._sum = torch.zeros_like(table, dtype=torch.promote_types(table.dtype, torch.float32))
        self._first: Tensor | None = None
        self._spread = torch.zeros((), device=table.device)
        self._is_summed = False

    def passed_on(self, gradient: Tensor, share: float) -> Tensor:
        """What a pass should hand to its own rows, given the gradient that it has found."""
        if not share:  # a filler's, which is zero
            return gradient
        if self._is_summed:
            return self._sum.to(gradient)
        whole = gradient.to(self._sum) / share
        self._sum += gradient.to(self._sum)
        self._first = whole if self._first is None else self._first
        self._spread = self._spread.maximum(torch.dist(whole, self._first))
        return whole.to(gradient)

    def error(self, data: World) -> float:
        """How far this rank's passes were from the sum, relative to it. All ranks must call it."""
        self._is_summed, total = True, data.sum(self._sum)
        first = total if self._first is None else self._first
        distance = self._spread + torch.dist(first, total)
        return float(distance and distance / total.norm())
