"""Describe what one rank writes to a checkpoint."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from launcher.checkpoints.pieces import Piece, file_name
from launcher.checkpoints.tensorfile import Entry
from launcher.distributed.shard import Shard
from launcher.distributed.state import TrainState


@dataclass
class PendingFile:
    """One rank's safetensors file before it is written: the tensors, and where each belongs."""

    stem: str
    rank: int
    entries: dict[str, Entry] = field(default_factory=dict)
    pieces: dict[str, Piece] = field(default_factory=dict)

    @property
    def file(self) -> str:
        return file_name(self.stem, self.rank)

    def add(self, key: str, shard: Shard, shape: Sequence[int]) -> None:
        is_whole, dtype = shard.size == math.prod(shape), shard.storage.dtype
        if shard.size or is_whole:
            self.entries[key] = Entry(
                dtype, shape if is_whole else [shard.size], lambda: [shard.values]
            )
            name = str(dtype).removeprefix("torch.")
            self.pieces[key] = Piece(
                self.stem, shard.start, shard.size, tuple(shape), name, shard.order
            )


class Contents(NamedTuple):
    """One rank's share of a checkpoint. `contents_of` builds it, and `Store.write` writes it."""

    live: PendingFile  # the tensors that training changes
    frozen: PendingFile  # frozen weights, kept apart so that checkpoints can share the file
    values: Mapping[str, Any]  # JSON for the manifest

    @property
    def entries(self) -> dict[str, Entry]:
        return self.live.entries | self.frozen.entries

    @property
    def pieces(self) -> dict[str, Piece]:
        return self.live.pieces | self.frozen.pieces


def contents_of(state: TrainState, rank: int) -> Contents:
    """List a rank's shards. The result refers to live tensors: nothing is gathered or copied."""
    live, frozen = PendingFile("rank", rank), PendingFile("frozen", rank)
    for prefix, collection in state.collections.items():
        for shard in collection.to_write():
            pending = frozen if shard.name in collection.frozen else live
            pending.add(f"{prefix}/{shard.name}", shard, collection.shapes[shard.name])
    return Contents(live, frozen, state.values)
