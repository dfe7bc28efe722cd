"""The one description of where a tensor's elements live, whatever the engine."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from torch import Tensor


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
        with self.writing() as values:
            values.copy_(whole.detach().reshape(-1)[self.start : self.start + self.size])


def padded_slice(numel: int, length: int, rank: int) -> tuple[int, int]:
    """Start and size of a rank's slice, when each rank takes `length` elements with padding."""
    start = min(rank * length, numel)
    return start, min(length, numel - start)
