"""Weighted means over micro-batches and ranks."""

from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor

from launcher.data.sources import MicroBatch
from launcher.distributed.world import World

_MOST_PENDING = 1024


class Means:
    """Running means of named values.

    The values stay on the device until they are wanted, since reading one makes the host wait.
    """

    def __init__(self) -> None:
        self._pending: list[tuple[str, Tensor, float]] = []
        self._terms: set[str] = set()  # the means whose sum is the loss, if `weight` names them
        self._sums: dict[str, tuple[float, float]] = {}

    def add(self, means: Mapping[str, Tensor], micro: MicroBatch) -> None:
        """Count each mean by its weight. Where `weight` has several, the rest go by the samples."""
        counts = micro.counts or {}
        self._terms.update(counts)
        for name, mean in means.items() if micro.weight else ():
            # The mean of nothing may be NaN, which a weight of 0 would not remove.
            if weight := counts.get(name, micro.samples if counts else micro.weight):
                self._pending.append((name, mean.detach(), weight))
        if len(self._pending) >= _MOST_PENDING:
            self._read()

    def _read(self) -> None:
        values = _numbers([mean for _, mean, _ in self._pending])
        for (name, _, weight), value in zip(self._pending, values, strict=True):
            total, weights = self._sums.get(name, (0.0, 0.0))
            self._sums[name] = (total + value * weight, weights + weight)
        self._pending.clear()

    def across(self, world: World) -> dict[str, float]:
        """The means over every rank. All ranks must call it."""
        self._read()
        parts, terms = defaultdict(list), set()
        for sums, own_terms in world.gather((self._sums, self._terms)):
            terms |= own_terms
            for name, part in sums.items():
                parts[name].append(part)
        means = {
            name: sum(total for total, _ in each) / sum(weight for _, weight in each)
            for name, each in parts.items()
        }
        if summed := [mean for name, mean in means.items() if name in terms]:
            means["loss"] = sum(summed)
        return means


def _numbers(scalars: list[Tensor]) -> list[float]:
    """The scalars' values, with one read of the device for all."""
    remote = [scalar.double() for scalar in scalars if scalar.is_cuda]
    values = iter(torch.stack(remote).tolist() if remote else [])
    return [next(values) if scalar.is_cuda else scalar.item() for scalar in scalars]
