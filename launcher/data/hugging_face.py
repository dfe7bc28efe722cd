"""Recognise a streamed data set of Hugging Face's that has several shards, as `Streams`."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from launcher.streams import Streams

# These count along the whole stream, so each shard by itself would give other samples.
_COUNTING = ("Skip", "Take", "Step", "Repeat", "Cycling")


@dataclass
class _Shard:
    """It has no `state_dict`: the library's own forgets what is in a shuffle buffer."""

    data: Any
    number: int
    epoch: int = 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __iter__(self) -> Iterator[Any]:
        shard = self.data.shard(self.data.num_shards, self.number)
        shard.set_epoch(self.epoch)
        yield from shard


def as_streams(data: Any) -> Streams | None:
    kind = getattr(sys.modules.get("datasets"), "IterableDataset", None)
    if not (kind and isinstance(data, kind) and getattr(data, "num_shards", 1) > 1):
        return None
    steps = list(_steps(getattr(data, "_ex_iterable", None)))
    if not steps or any(word in type(step).__name__ for step in steps for word in _COUNTING):
        return None
    return Streams(_Shard(data, number) for number in range(data.num_shards))


def _steps(step: Any) -> Iterator[Any]:
    """The steps of a pipeline, each of which wraps one or several others."""
    if step is not None:
        yield step
        for inner in [getattr(step, "ex_iterable", None), *getattr(step, "ex_iterables", [])]:
            yield from _steps(inner)
