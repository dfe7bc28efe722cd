"""Load one rank's part of each global batch, from an indexed or an iterable data set."""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sized
from typing import Any, NamedTuple

import torch
from torch.utils.data import ChainDataset, ConcatDataset, IterableDataset, Subset, TensorDataset

from launcher.base.errors import Failure, Refusal
from launcher.data.fingerprints import fingerprint
from launcher.data.order import Permutation, Split
from launcher.data.seeding import derive, host_state, seed_host
from launcher.recipe import Recipe, defines

_CHECKED_WHOLE = 2  # batches at a stream's start; after them, one sample of each is compared
_REPEATS = 3  # of a reading, before samples count as having no randomness of their own

Cursor = dict[str, Any]
"""Where a source's next batch begins, as JSON. Only the source knows what is in it."""


class MicroBatch(NamedTuple):
    """What the recipe's `loss` is called on once."""

    batch: Any
    weight: float
    offset: int  # of its first sample, in the global batch
    samples: int


class LocalBatch(NamedTuple):
    """One rank's part of a global batch."""

    micro_batches: list[MicroBatch]
    size: int  # of the global batch
    offset: int  # of the global batch's first sample, in its epoch
    cursor: Cursor  # where the batch after this one begins
    fingerprint: int = 0  # of samples that every rank has read; 0 if there is none


class Source(ABC):
    """Gives one rank its part of each global batch, from any cursor on.

    The cursors here are an epoch and the offset of a sample in it. A batch never spans two epochs.
    """

    def __init__(self, recipe: Recipe, data: Any, split: Split, seed: int) -> None:
        self.recipe = recipe
        self.data = data
        self.split = split
        self.seed = seed
        self._weighs = defines(recipe, "weight")

    is_training = False
    """Training data is told each epoch, if it has a `set_epoch`."""

    size: int | None = None
    """The samples in an epoch, where that is known without reading them."""

    @property
    def start(self) -> Cursor:
        return {"epoch": 0, "offset": 0}

    def batches(
        self, cursor: Cursor, epochs: int | None, worker: int = 0, workers: int = 1
    ) -> Iterator[LocalBatch]:
        """The batches from `cursor` on, of which a loader worker takes one in every `workers`."""
        turns = itertools.cycle(number == worker for number in range(workers))
        for epoch in itertools.islice(itertools.count(cursor["epoch"]), epochs):
            for part in self._told_of_epochs():
                seed_host(derive(self.seed, "set_epoch", epoch))
                part.set_epoch(epoch)
            yield from self._epoch(
                epoch, cursor["offset"] if epoch == cursor["epoch"] else 0, turns
            )

    def workers(self, asked: int) -> int:
        """How many of the loader workers that were asked for can be used."""
        return asked

    def sample_fingerprint(self) -> int | None:
        """A checksum of some samples, equal on ranks that have the same data set.

        None for a stream, and for a data set that has randomness of its own.
        """
        return None

    def steps_left(self, cursor: Cursor, epochs: int) -> int:
        """The number of batches from `cursor` to the end of a run of `epochs` epochs."""
        size, batch = self._count(), self.split.batch_size
        rest_of_epoch: int = -(-(size - cursor["offset"]) // batch)
        return rest_of_epoch + int(epochs - cursor["epoch"] - 1) * -(-size // batch)

    @abstractmethod
    def _count(self) -> int:
        """The samples in an epoch, even if they have to be read to know."""

    @abstractmethod
    def _epoch(self, epoch: int, offset: int, turns: Iterator[bool]) -> Iterator[LocalBatch]:
        """The batches of an epoch from `offset` on. `turns` says of each if it is to be loaded."""

    def _told_of_epochs(self) -> list[Any]:
        return _with_set_epoch(self.data) if self.is_training else []

    def _micro_batch(self, batch: Any, part: range) -> MicroBatch:
        weight = float(self.recipe.weight(batch)) if self._weighs else float(len(part))
        if not 0 <= weight < math.inf:
            raise Failure(f"the recipe's weight() gave {weight}: it must be a count, 0 or more.")
        return MicroBatch(batch, weight, part.start, len(part))


class IndexedSource(Source):
    """A data set with `__getitem__`, of which each rank loads only its own samples."""

    size: int

    def __init__(self, recipe: Recipe, data: Any, split: Split, seed: int, shuffle: bool) -> None:
        super().__init__(recipe, data, split, seed)
        self.size = len(data)
        self.shuffle = shuffle
        self._is_tensors = type(data) is TensorDataset and not defines(recipe, "collate")
        self._is_random = False
        self._is_repeatable = True

    def _count(self) -> int:
        return self.size

    def sample_fingerprint(self) -> int | None:
        def take() -> int:
            seed_host(self.seed)
            return fingerprint(self._samples(sorted({0, self.size // 2, self.size - 1})))

        if not self._is_repeatable:
            return None
        first = take()
        self._is_repeatable = all(take() == first for _ in range(_REPEATS))
        return first if self._is_repeatable else None

    def _epoch(self, epoch: int, offset: int, turns: Iterator[bool]) -> Iterator[LocalBatch]:
        order = Permutation(self.size, derive(self.seed, epoch)) if self.shuffle else None
        may_differ = self.split.ranks > 1 and self._told_of_epochs()
        for start in range(offset, self.size, self.split.batch_size):
            if next(turns):
                checksum = self.sample_fingerprint() if may_differ and start == offset else None
                yield self._load(epoch, start, order)._replace(fingerprint=checksum or 0)

    def _load(self, epoch: int, offset: int, order: Permutation | None) -> LocalBatch:
        size = min(self.split.batch_size, self.size - offset)
        micro_batches = []
        for part in self.split.micro_batches(size):
            first, end = offset + part.start, offset + part.stop
            indices = torch.from_numpy(order[first:end]) if order else torch.arange(first, end)
            if self._is_tensors:
                batch = [tensor.index_select(0, indices) for tensor in self.data.tensors]
            else:
                batch = self._fetch(indices.tolist(), epoch, first)
            micro_batches.append(self._micro_batch(batch, part))
        return LocalBatch(micro_batches, size, offset, {"epoch": epoch, "offset": offset + size})

    def _fetch(self, indices: list[int], epoch: int, offset: int) -> Any:
        """Seeding each sample can cost more than loading it, so that starts when one needs it."""
        if not self._is_random:
            before = host_state()
            batch = self.recipe.collate(self._samples(indices))
            if host_state() == before:
                return batch
            self._is_random = True
        samples = []
        for index in indices:
            seed_host(derive(self.seed, epoch, index))
            samples += self._samples([index])
        seed_host(derive(self.seed, "collate", epoch, offset))
        return self.recipe.collate(samples)

    def _samples(self, indices: list[int]) -> list[Any]:
        if many := getattr(self.data, "__getitems__", None):
            return list(many(indices))
        return [self.data[index] for index in indices]


class IterableSource(Source):
    """Every rank reads the whole stream, under the same seeds, and keeps its own samples."""

    def workers(self, asked: int) -> int:
        return min(asked, 1)

    def _count(self) -> int:
        return len(self.data) if isinstance(self.data, Sized) else sum(1 for _ in self._read(0))

    def _epoch(self, epoch: int, offset: int, turns: Iterator[bool]) -> Iterator[LocalBatch]:
        stream = itertools.islice(self._read(epoch), offset, None)
        checked_whole = offset + _CHECKED_WHOLE * self.split.batch_size
        while samples := list(itertools.islice(stream, self.split.batch_size)):
            checked = samples if offset < checked_whole else samples[-1]
            checksum = fingerprint(checked) if self.split.ranks > 1 else 0  # before `collate`
            micro_batches = []
            for part in self.split.micro_batches(len(samples)):
                seed_host(derive(self.seed, "collate", epoch, offset + part.start))
                batch = self.recipe.collate(samples[part.start : part.stop])
                micro_batches.append(self._micro_batch(batch, part))
            after = {"epoch": epoch, "offset": offset + len(samples)}
            yield LocalBatch(micro_batches, len(samples), offset, after, checksum)
            offset += len(samples)
        if offset == 0:
            raise Failure(
                f"{type(self.data).__name__} gave no samples in epoch {epoch + 1}.\n"
                "Its __iter__ must start from the beginning each time that it is called."
            )

    def _read(self, epoch: int) -> Iterator[Any]:
        seed_host(derive(self.seed, epoch))
        stream = iter(self.data)
        for index in itertools.count():
            seed_host(derive(self.seed, epoch, index))
            try:
                yield next(stream)
            except StopIteration:
                return


def _with_set_epoch(data: Any) -> list[Any]:
    if hasattr(data, "set_epoch"):
        return [data]
    if isinstance(data, Subset):  # torch's own wrappers do not pass the call on
        return _with_set_epoch(data.dataset)
    if isinstance(data, ConcatDataset | ChainDataset):
        return [part for inner in data.datasets for part in _with_set_epoch(inner)]
    return []


def open_source(
    recipe: Recipe, method: str, data: Any, split: Split, seed: int, shuffle: bool
) -> Source:
    seed = derive(seed, method)
    if isinstance(data, IterableDataset):
        return IterableSource(recipe, data, split, seed)
    if not (isinstance(data, Sized) and hasattr(data, "__getitem__")):
        raise Refusal(
            f"the recipe's {method}() gave a {type(data).__name__}.\nReturn a Dataset with "
            "__len__ and __getitem__, or an IterableDataset; the launcher makes the batches."
        )
    if len(data) == 0:
        raise Refusal(f"the recipe's {method}() gave an empty data set.")
    return IndexedSource(recipe, data, split, seed, shuffle)
