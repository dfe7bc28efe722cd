"""Load one rank's part of each global batch, from an indexed or an iterable data set."""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sized
from typing import Any, NamedTuple

import torch
from torch.utils.data import IterableDataset, TensorDataset

from launcher.base.errors import Failure, Refusal
from launcher.data.order import Permutation, Position, Split
from launcher.data.seeding import derive, host_state, seed_host
from launcher.recipe import Recipe, defines


class MicroBatch(NamedTuple):
    batch: Any
    weight: float
    place: int  # of its first sample, in the global batch
    samples: int


class Share(NamedTuple):
    """One rank's part of a global batch."""

    micro_batches: list[MicroBatch]
    size: int  # of the global batch
    start: Position


class Source(ABC):
    def __init__(self, recipe: Recipe, data: Any, split: Split, seed: int) -> None:
        self.recipe = recipe
        self.data = data
        self.split = split
        self.seed = seed
        self._weighs = defines(recipe, "weight")

    size: int | None = None
    """The samples in an epoch, where that is known without reading them."""

    @abstractmethod
    def shares(
        self, start: Position, epochs: int | None, worker: int = 0, workers: int = 1
    ) -> Iterator[Share]:
        """The batches from `start` on, of which a loader worker takes one in every `workers`."""

    def count(self) -> int:
        return self.size if self.size is not None else sum(1 for _ in self.data)

    def _micro_batch(self, batch: Any, places: range) -> MicroBatch:
        weight = float(self.recipe.weight(batch)) if self._weighs else float(len(places))
        if not 0 <= weight < math.inf:
            raise Failure(f"the recipe's weight() gave {weight}: it must be a count, 0 or more.")
        return MicroBatch(batch, weight, places.start, len(places))


class IndexedSource(Source):
    size: int

    def __init__(self, recipe: Recipe, data: Any, split: Split, seed: int, shuffle: bool) -> None:
        super().__init__(recipe, data, split, seed)
        self.size = len(data)
        self.shuffle = shuffle
        self._is_tensors = type(data) is TensorDataset and not defines(recipe, "collate")
        self._is_random = False

    def shares(
        self, start: Position, epochs: int | None, worker: int = 0, workers: int = 1
    ) -> Iterator[Share]:
        turn = itertools.cycle(range(workers))
        for epoch in itertools.islice(itertools.count(start.epoch), epochs):
            order = Permutation(self.size, derive(self.seed, epoch)) if self.shuffle else None
            first = start.offset if epoch == start.epoch else 0
            for offset in range(first, self.size, self.split.batch_size):
                if next(turn) == worker:
                    yield self._load(Position(epoch, offset), order)

    def _load(self, at: Position, order: Permutation | None) -> Share:
        size = min(self.split.batch_size, self.size - at.offset)
        micro_batches = []
        for places in self.split.micro_batches(size):
            first, end = at.offset + places.start, at.offset + places.stop
            indices = torch.from_numpy(order[first:end]) if order else torch.arange(first, end)
            if self._is_tensors:
                batch = [tensor.index_select(0, indices) for tensor in self.data.tensors]
            else:
                batch = self._fetch(indices.tolist(), at.epoch, first)
            micro_batches.append(self._micro_batch(batch, places))
        return Share(micro_batches, size, at)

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

    def __init__(self, recipe: Recipe, data: Any, split: Split, seed: int) -> None:
        super().__init__(recipe, data, split, seed)
        self.size = None

    def count(self) -> int:
        return len(self.data) if isinstance(self.data, Sized) else sum(1 for _ in self._read(0))

    def shares(
        self, start: Position, epochs: int | None, worker: int = 0, workers: int = 1
    ) -> Iterator[Share]:
        assert workers == 1, "a stream has one reader"
        for epoch in itertools.islice(itertools.count(start.epoch), epochs):
            offset = start.offset if epoch == start.epoch else 0
            stream = itertools.islice(self._read(epoch), offset, None)
            while samples := list(itertools.islice(stream, self.split.batch_size)):
                micro_batches = []
                for places in self.split.micro_batches(len(samples)):
                    seed_host(derive(self.seed, "collate", epoch, offset + places.start))
                    batch = self.recipe.collate(samples[places.start : places.stop])
                    micro_batches.append(self._micro_batch(batch, places))
                yield Share(micro_batches, len(samples), Position(epoch, offset))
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
