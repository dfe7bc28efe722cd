from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Shard:
    """A run of one parameter's elements that this rank holds.

    Every engine's layout comes down to such runs, so one checkpoint format serves them all.
    """

    name: str  # the recipe's own name for the parameter
    start: int  # where the run begins in the flattened parameter
    size: int
    storage: Tensor  # holds it, shaped as the optimizer's state is
    offset: int = 0  # where the run begins in the flattened storage
    stepped_as: Tensor | None = None  # what the optimizer knows it by, if not by `storage`

    @classmethod
    def whole(cls, name: str, tensor: Tensor) -> "Shard":
        return cls(name, 0, tensor.numel(), tensor)

    @property
    def optimizer_key(self) -> Tensor:
        return self.storage if self.stepped_as is None else self.stepped_as

    def within(self, tensor: Tensor) -> Tensor:
        """This run's elements of a tensor laid out like `storage`, as a view."""
        return tensor.detach().view(-1)[self.offset : self.offset + self.size]

    @property
    def values(self) -> Tensor:
        return self.within(self.storage)


def padded_run(numel: int, length: int, rank: int) -> tuple[int, int]:
    """Start and size of a rank's run, when each rank takes `length` elements, padding included."""
    start = min(rank * length, numel)
    return start, min(length, numel - start)
