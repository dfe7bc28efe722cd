"""A run's state as one rank holds it: what the trainer gives the `checkpoints` package to save."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from launcher.distributed.shard import Shard, balance_over_ranks


@dataclass(frozen=True)
class Collection:
    """This rank's shards of some named tensors, such as the weights."""

    shards: Sequence[Shard]
    shapes: Mapping[str, Sequence[int]]  # of the whole tensors
    replica: tuple[int, int] = (0, 1)  # its number among the ranks that hold these, and their count
    frozen: frozenset[str] = frozenset()  # the tensors that are not expected to change

    @classmethod
    def whole(
        cls, tensors: Mapping[str, Tensor], replica: tuple[int, int] = (0, 1)
    ) -> "Collection":
        shards = [Shard.whole(name, tensor) for name, tensor in tensors.items()]
        return cls(shards, {name: tensor.shape for name, tensor in tensors.items()}, replica)

    def to_write(self) -> list[Shard]:
        """The shards that this rank is to write. Replicas divide them evenly."""
        replica, replicas = self.replica
        writers = balance_over_ranks((shard.size for shard in self.shards), replicas)
        return [shard for shard, w in zip(self.shards, writers, strict=True) if w == replica]


@dataclass(frozen=True)
class TrainState:
    """Named collections of shards, and JSON values, of which rank 0's are saved."""

    collections: Mapping[str, Collection]
    values: Mapping[str, Any]
