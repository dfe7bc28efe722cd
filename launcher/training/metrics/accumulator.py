"""Weighted means over micro-batches and ranks."""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from launcher.data.sources import MicroBatch
from launcher.distributed.transfers import read_scalars
from launcher.distributed.world import World
from launcher.model.objective import NamedMeans

_MOST_PENDING = 1024


class Rider(Protocol):
    """Numbers that are summed in the same all-reduce as the means."""

    def numbers(self) -> list[float]: ...

    def on_sums(self, sums: list[float]) -> None: ...


class MetricAccumulator:
    """Running means of named values.

    The values stay on the device until they are wanted, since reading one makes the host wait.
    """

    def __init__(self) -> None:
        self.reduced: dict[str, float] | None = None  # for a caller to keep what `across` gave
        self._pending: list[tuple[str, Tensor, Tensor | float]] = []
        self._terms: set[str] = set()  # the means whose sum is the loss, if `weight` names them
        self._sums: dict[str, tuple[float, float]] = {}

    def add(self, means: NamedMeans, micro: MicroBatch) -> None:
        """Count each mean by its weight. Where `weight` has several, the rest go by the samples."""
        counts = micro.counts or {}
        self._terms.update(counts)
        for name, mean in means.items() if micro.weight else ():
            weight = counts.get(name, micro.samples if counts else micro.weight)
            self._pending.append((name, mean.detach(), means.counts.get(name, weight)))
        if len(self._pending) >= _MOST_PENDING:
            self._read()

    def _read(self) -> None:
        tensors = [x for _, *pair in self._pending for x in pair if isinstance(x, Tensor)]
        numbers = iter(read_scalars(tensors))
        for name, _, count in self._pending:
            value, weight = next(numbers), next(numbers) if isinstance(count, Tensor) else count
            if weight:  # the mean of nothing may be NaN, which a weight of 0 would not remove
                total, weights = self._sums.get(name, (0.0, 0.0))
                self._sums[name] = (total + value * weight, weights + weight)
        self._pending.clear()

    def across(
        self, world: World, names: list[str] | None = None, rider: Rider | None = None
    ) -> dict[str, float]:
        """The means over every rank. All ranks must call it.

        `names` has those that earlier calls have met, and gets any new ones. While there are none,
        this takes one message of a fixed size, however many the ranks are.
        """
        self._read()
        names = [] if names is None else names
        rows: dict[str, Sequence[float]] | None
        if world.size == 1:
            rows = {name: self._row(name) for name in self._sums}
        else:
            while (rows := self._summed(world, names, rider)) is None:
                met = (name for own in world.gather(list(self._sums)) for name in own)
                names[:] = dict.fromkeys([*names, *met])
        means = {name: total / weight for name, (total, weight, _) in rows.items() if weight}
        if summed := [mean for name, mean in means.items() if rows[name][2]]:
            means["loss"] = sum(summed)
        return means

    def _row(self, name: str) -> Sequence[float]:
        """A mean's weighted sum, its weight, and whether it is a term of the loss."""
        return (*self._sums.get(name, (0.0, 0.0)), name in self._terms)

    def _summed(
        self, world: World, names: list[str], rider: Rider | None
    ) -> dict[str, Sequence[float]] | None:
        """The rows of all ranks added up, or None if a rank has a mean that `names` lacks."""
        numbers = [number for name in names for number in self._row(name)]
        extra = rider.numbers() if rider else []
        has_new, *sums = world.sum_numbers([bool(self._sums.keys() - names), *numbers, *extra])
        if rider and not has_new:
            rider.on_sums(sums[len(numbers) :])
        return None if has_new else {n: sums[3 * k : 3 * k + 3] for k, n in enumerate(names)}
