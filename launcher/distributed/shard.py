"""The one description of where a tensor's elements live, whatever the engine."""

import heapq
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor


class Order(NamedTuple):
    """Another order of a tensor's elements, in which a split by columns is one into slices.

    Each of the `rows` is cut into `parts`. All rows' first parts come first, then their second.
    """

    rows: int
    parts: int

    def apply(self, whole: Tensor) -> Tensor:
        return whole.reshape(self.rows, self.parts, -1).transpose(0, 1).reshape(whole.shape)

    def undo(self, ordered: Tensor) -> Tensor:
        return ordered.reshape(self.parts, self.rows, -1).transpose(0, 1).reshape(ordered.shape)


@dataclass(frozen=True)
class Shard:
    """A contiguous slice of one flattened parameter, which this rank holds.

    Every engine's layout comes down to such slices, so one checkpoint format serves them all.
    """

    name: str  # the recipe's own name for the parameter
    start: int  # where the slice begins in the flattened parameter
    size: int
    storage: Tensor  # holds the slice, and is shaped as the optimizer's state is
    offset: int = 0  # where the slice begins in the flattened storage
    stepped_as: Tensor | None = None  # the tensor that the optimizer knows, if it is not `storage`
    order: Order | None = None  # in which the parameter is flattened, if not row by row

    @classmethod
    def whole(cls, name: str, tensor: Tensor) -> "Shard":
        return cls(name, 0, tensor.numel(), tensor)

    @property
    def optimizer_key(self) -> Tensor:
        return self.storage if self.stepped_as is None else self.stepped_as

    def within(self, tensor: Tensor) -> Tensor:
        """This slice of a tensor that is laid out like `storage`: a view, if that is contiguous."""
        return tensor.detach().reshape(-1)[self.offset : self.offset + self.size]

    @property
    def values(self) -> Tensor:
        return self.within(self.storage)

    def with_values(self, values: Tensor) -> "Shard":
        """The same slice of another tensor that has the parameter's shape."""
        return Shard(self.name, self.start, self.size, values, order=self.order)

    @contextmanager
    def writing(self) -> Iterator[Tensor]:
        """The slice, to be written to. This works on a channels-last storage too."""
        storage = self.storage.detach()
        contiguous = storage.contiguous()
        yield self.within(contiguous)
        if contiguous is not storage:
            storage.copy_(contiguous)

    def copy_from(self, whole: Tensor) -> None:
        """Take this slice's values from the whole parameter."""
        whole = self.order.apply(whole.detach()) if self.order else whole.detach()
        with self.writing() as values:
            values.copy_(whole.reshape(-1)[self.start : self.start + self.size])


def padded_slice(numel: int, length: int, rank: int) -> tuple[int, int]:
    """Start and size of a rank's slice, when each rank takes `length` elements with padding."""
    start = min(rank * length, numel)
    return start, min(length, numel - start)


def deal_evenly(sizes: Iterable[int], ranks: int) -> Iterator[int]:
    """A rank for each of the sizes in turn: the first of those that have been given least."""
    loads = [(0, rank) for rank in range(ranks)]
    for size in sizes:
        load, rank = loads[0]
        heapq.heapreplace(loads, (load + size, rank))
        yield rank
