"""Weighted means over micro-batches and ranks."""

from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor

from launcher.distributed.world import World

_MOST_PENDING = 256


class Means:
    """Running means of named values.

    The values stay on the device until they are wanted, since reading one makes the host wait.
    """

    def __init__(self) -> None:
        self._pending: list[tuple[Mapping[str, Tensor], float]] = []
        self._sums: dict[str, tuple[float, float]] = {}

    def add(self, means: Mapping[str, Tensor], weight: float) -> None:
        if weight:  # the mean of nothing may be NaN
            self._pending.append(({name: mean.detach() for name, mean in means.items()}, weight))
        if len(self._pending) >= _MOST_PENDING:
            self._read()

    def _read(self) -> None:
        pending = [(name, mean, w) for means, w in self._pending for name, mean in means.items()]
        for (name, _, weight), value in zip(
            pending, _numbers([p[1] for p in pending]), strict=True
        ):
            total, weights = self._sums.get(name, (0.0, 0.0))
            self._sums[name] = (total + value * weight, weights + weight)
        self._pending.clear()

    def across(self, world: World) -> dict[str, float]:
        """The means over every rank. All ranks must call it."""
        self._read()
        parts = defaultdict(list)
        for sums in world.gather(self._sums):
            for name, part in sums.items():
                parts[name].append(part)
        return {
            name: sum(total for total, _ in each) / sum(weight for _, weight in each)
            for name, each in parts.items()
        }


def _numbers(scalars: list[Tensor]) -> list[float]:
    """The scalars' values, with one read of the device for all."""
    remote = [scalar.double() for scalar in scalars if scalar.is_cuda]
    values = iter(torch.stack(remote).tolist() if remote else [])
    return [next(values) if scalar.is_cuda else scalar.item() for scalar in scalars]
