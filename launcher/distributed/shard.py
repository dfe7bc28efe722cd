"""`Shard`: how every strategy tells checkpoints and optimizers which elements a rank holds."""

import heapq
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor


class Order(NamedTuple):
    """A permutation of a tensor's elements that makes each rank's columns one contiguous slice.

    Tensor parallelism needs it. Each of the `rows` is cut into `parts`. All rows' first parts come
    first, then their second, and so on.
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

    Every engine's layout comes down to such slices, so one checkpoint format serves them all. A
    strategy returns them from `shards` and `working_shards`. No method communicates.
    """

    name: str
    """The parameter's name in the recipe's model."""
    start: int
    """Where the slice begins in the flattened parameter."""
    size: int
    """The slice's number of elements, without padding. It may be 0."""
    storage: Tensor
    """The live tensor that holds the slice, and maybe more. Optimizer state has its shape."""
    offset: int = 0
    """Where the slice begins in the flattened `storage`."""
    stepped_as: Tensor | None = None
    """The tensor that the optimizer was given for this slice, if that is not `storage`."""
    order: Order | None = None
    """The permutation that is applied before the parameter is flattened, if there is one."""

    @classmethod
    def whole(cls, name: str, tensor: Tensor) -> "Shard":
        """The shard that covers all of an unsharded tensor."""
        return cls(name, 0, tensor.numel(), tensor)

    @property
    def optimizer_key(self) -> Tensor:
        """The tensor under which `optimizer.state` has this slice's state."""
        return self.storage if self.stepped_as is None else self.stepped_as

    def within(self, tensor: Tensor) -> Tensor:
        """This slice of a tensor that is laid out like `storage`: a view, if that is contiguous."""
        return tensor.detach().reshape(-1)[self.offset : self.offset + self.size]

    @property
    def values(self) -> Tensor:
        """The slice as a flat tensor, to read. To change it, use `writing`."""
        return self.within(self.storage)

    def with_values(self, values: Tensor) -> "Shard":
        """The same slice of the parameter, held in `values` instead, as for a moving average."""
        return Shard(self.name, self.start, self.size, values, order=self.order)

    @contextmanager
    def writing(self) -> Iterator[Tensor]:
        """Yield the slice as a flat tensor, to write to. Channels-last storage works too."""
        storage = self.storage.detach()
        contiguous = storage.contiguous()
        yield self.within(contiguous)
        if contiguous is not storage:
            storage.copy_(contiguous)

    def copy_from(self, whole: Tensor) -> None:
        """Overwrite the slice with its part of `whole`, which has the full parameter's shape."""
        whole = self.order.apply(whole.detach()) if self.order else whole.detach()
        with self.writing() as values:
            values.copy_(whole.reshape(-1)[self.start : self.start + self.size])


def padded_slice(numel: int, length: int, rank: int) -> tuple[int, int]:
    """Start and size of a rank's slice, when each rank takes `length` elements with padding."""
    start = min(rank * length, numel)
    return start, min(length, numel - start)


def balance_over_ranks(sizes: Iterable[int], ranks: int) -> Iterator[int]:
    """Balance items over ranks: for each size in turn, yield the first rank with the least load."""
    loads = [(0, rank) for rank in range(ranks)]
    for size in sizes:
        load, rank = loads[0]
        heapq.heapreplace(loads, (load + size, rank))
        yield rank
