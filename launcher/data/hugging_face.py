"""Convert a sharded Hugging Face `IterableDataset` to `Streams`, so ranks split the reading."""

import itertools
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from launcher.streams import Streams

# Pipeline steps for which reading the shards separately gives the same samples as the full stream.
_SHARDWISE_STEPS = {
    "ArrowExamplesIterable",
    "BufferShuffledExamplesIterable",
    "ExamplesIterable",
    "FilteredExamplesIterable",
    "FormattedExamplesIterable",
    "InterleavedShardsExamplesIterable",
    "MappedExamplesIterable",
    "RebatchedArrowExamplesIterable",
    "SelectColumnsIterable",
    "ShuffledDataSourcesArrowExamplesIterable",
    "ShuffledDataSourcesExamplesIterable",
    "VerticallyConcatenatedMultiSourcesExamplesIterable",
}
_COUNTING_OPTIONS = ("with_indices", "drop_last_batch")  # options that count along the whole stream
_SAMPLES_COMPARED = 4


@dataclass
class DatasetShard:
    """One shard of a Hugging Face `IterableDataset`, as one part of a `Streams`."""

    data: Any
    number: int
    epoch: int = 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __iter__(self) -> Iterator[Any]:
        shard = self.data.shard(self.data.num_shards, self.number)
        shard.set_epoch(self.epoch)
        yield from shard


def is_streamed(data: Any) -> bool:
    kind = getattr(sys.modules.get("datasets"), "IterableDataset", None)
    return kind is not None and isinstance(data, kind)


def as_streams(data: Any) -> Streams | None:
    """Return one part for each shard, or None if the pipeline cannot be read shard by shard."""
    if not is_streamed(data) or getattr(data, "num_shards", 1) < 2:
        return None
    steps = list(_steps(getattr(data, "_ex_iterable", None)))
    if not steps or getattr(data, "_distributed", None) or not all(map(_is_shardwise, steps)):
        return None
    return Streams(DatasetShard(data, number) for number in range(data.num_shards))


def first_samples(part: Any) -> list[Any]:
    """Return a few samples of a Hugging Face part. Reading any other may have side effects."""
    is_known = isinstance(part, DatasetShard) or is_streamed(part)
    return list(itertools.islice(part, _SAMPLES_COMPARED)) if is_known else []


def state_omits_shuffle_buffer(part: Any) -> bool:
    """Whether a part's `state_dict` leaves out what is in its shuffle buffer."""
    steps = _steps(getattr(part, "_ex_iterable", None)) if is_streamed(part) else ()
    return any("BufferShuffled" in type(step).__name__ for step in steps)


def _is_shardwise(step: Any) -> bool:
    is_counting = any(getattr(step, option, False) for option in _COUNTING_OPTIONS)
    return type(step).__name__ in _SHARDWISE_STEPS and not is_counting


def _steps(step: Any) -> Iterator[Any]:
    """Yield the steps of a pipeline, each of which wraps one or more others."""
    if step is not None:
        yield step
        for inner in [getattr(step, "ex_iterable", None), *getattr(step, "ex_iterables", [])]:
            yield from _steps(inner)
