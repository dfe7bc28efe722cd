"""Describe what one rank writes to a checkpoint, and merge the ranks' indexes for the manifest."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from launcher.base.errors import Failure
from launcher.checkpoints.tensorfile import Entry
from launcher.distributed.shard import Shard
from launcher.distributed.state import TrainState

TensorIndex = dict[str, dict[str, Any]]
"""Maps each key to its tensor's shape and dtype, and to the file and offset of each piece."""


@dataclass
class PendingFile:
    """One rank's safetensors file before it is written: the tensors, and their manifest index."""

    file: str
    entries: dict[str, Entry] = field(default_factory=dict)
    index: TensorIndex = field(default_factory=dict)

    def add(self, key: str, shard: Shard, shape: Sequence[int]) -> None:
        is_whole, dtype = shard.size == math.prod(shape), shard.storage.dtype
        if shard.size or is_whole:
            self.entries[key] = Entry(
                dtype, shape if is_whole else [shard.size], lambda: [shard.values]
            )
            self.index[key] = {
                "shape": list(shape),
                "dtype": str(dtype).removeprefix("torch."),
                "pieces": [{"file": self.file, "start": shard.start, "size": shard.size}],
                **({"order": list(shard.order)} if shard.order else {}),
            }


class Contents(NamedTuple):
    """One rank's share of a checkpoint. `contents_of` builds it, and `Store.write` writes it."""

    live: PendingFile  # the tensors that training changes
    frozen: PendingFile  # frozen weights, kept apart so that checkpoints can share the file
    values: Mapping[str, Any]  # JSON for the manifest

    @property
    def entries(self) -> dict[str, Entry]:
        return self.live.entries | self.frozen.entries

    @property
    def tensors(self) -> TensorIndex:
        return self.live.index | self.frozen.index


def contents_of(state: TrainState, rank: int) -> Contents:
    """List a rank's shards. The result refers to live tensors: nothing is gathered or copied."""
    live, frozen = (PendingFile(f"{stem}-{rank:05d}.safetensors") for stem in ("rank", "frozen"))
    for prefix, collection in state.collections.items():
        for shard in collection.to_write():
            pending = frozen if shard.name in collection.frozen else live
            pending.add(f"{prefix}/{shard.name}", shard, collection.shapes[shard.name])
    return Contents(live, frozen, state.values)


def merge(indexes: Iterable[TensorIndex]) -> TensorIndex:
    """Merge all ranks' indexes, and check that the pieces cover each element exactly once."""
    tensors: TensorIndex = {}
    for index in indexes:
        for key, entry in index.items():
            tensors.setdefault(key, {**entry, "pieces": []})["pieces"] += entry["pieces"]
    for key, entry in tensors.items():
        entry["pieces"].sort(key=lambda piece: piece["start"])
        ends = [0, *(piece["start"] + piece["size"] for piece in entry["pieces"])]
        if ends != [*(piece["start"] for piece in entry["pieces"]), math.prod(entry["shape"])]:
            raise Failure(f"the strategy's shards do not hold each element of {key} exactly once.")
    return tensors
