"""The types of `Strategy.footprint`, which tells `estimate` the size of an engine's buffers."""

from collections.abc import Iterable
from typing import NamedTuple

from torch import nn


class ModelSizes(NamedTuple):
    """The numbers of elements by which engines size their buffers."""

    parameters: list[int]
    trainable: list[int]
    matrices: list[int]
    blocks: list[int]

    @classmethod
    def of(cls, model: nn.Module, blocks: Iterable[nn.Module]) -> "ModelSizes":
        parameters = list(model.parameters())
        return cls(
            parameters=[p.numel() for p in parameters],
            trainable=[p.numel() for p in parameters if p.requires_grad],
            matrices=[p.numel() for p in parameters if p.ndim > 1],
            blocks=[sum(p.numel() for p in block.parameters()) for block in blocks],
        )

    @property
    def largest_unit(self) -> int:
        """The largest block or parameter."""
        return max(self.parameters + self.blocks)


class Footprint(NamedTuple):
    """A rank's peak bytes beyond weights and optimizer state, as tested on simulated GPUs."""

    gradients: float
    keeps_gradients: bool  # whether they stay allocated during a forward pass
    # Buckets, gathered weights and temporary copies, at the three moments when a peak may come:
    at_backward_start: float
    at_backward_end: float
    in_step: float
