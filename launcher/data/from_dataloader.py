"""The source for a `DataLoader` over an indexed data set. Its batches are the global batches."""

import itertools
import operator
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch.utils.data import BatchSampler, DataLoader

from launcher.base.errors import Failure
from launcher.base.notices import notice
from launcher.data.checksums import sample_checksum
from launcher.data.generators import OwnGenerators
from launcher.data.indexed import IndexedSource
from launcher.data.order import Split
from launcher.data.seeding import derive, seed_host
from launcher.data.sources import Cursor, LocalBatch
from launcher.recipe import Recipe

_PROBED_BATCHES = 16


class DataLoaderSource(IndexedSource):
    """Takes the order of the samples from a user's `DataLoader`, which is itself never iterated.

    Every rank runs the loader's batch sampler with the same seeds, and loads only its own share of
    each batch of indices.
    """

    _may_repeat = True

    def __init__(self, recipe: Recipe, loader: DataLoader[Any], split: Split, seed: int) -> None:
        super().__init__(recipe, loader.dataset, split, seed, shuffle=False)
        self._batch_sampler: Any = loader.batch_sampler
        self._samplers: list[Any] = [
            self._batch_sampler,
            getattr(self._batch_sampler, "sampler", None),
        ]
        found = (getattr(sampler, "generator", None) for sampler in self._samplers)
        self._generators = [(g, g.initial_seed()) for g in found if isinstance(g, torch.Generator)]
        others = [g for g, _ in self._generators]
        self._sampler_generators = OwnGenerators(
            {"sampler": self._batch_sampler}, others, beside=loader.dataset
        )
        first, again = (list(itertools.islice(self._indices(0), _PROBED_BATCHES)) for _ in "12")
        if first != again:
            notice(
                "the DataLoader's sampler keeps state of its own, so the run cannot "
                "be resumed exactly. Compute its order from the epoch, in set_epoch."
            )
        largest = loader.batch_size or max(map(len, first), default=1)
        self.split = replace(split, batch_size=largest)

    def train(self, drops_last: bool) -> None:
        self.is_training = True
        if drops_last and type(sampler := self._batch_sampler) is BatchSampler:
            self._batch_sampler = BatchSampler(sampler.sampler, sampler.batch_size, drop_last=True)
        elif drops_last:
            notice("train.drop_last does not apply to a DataLoader's own batch sampler.")

    def steps_left(self, cursor: Cursor, epochs: int) -> int:
        def count(epoch: int) -> int:
            offset = cursor["offset"] if epoch == cursor["epoch"] else 0
            if not offset and type(self._batch_sampler) is BatchSampler:
                with suppress(TypeError):  # its sampler may have no length
                    return len(self._batch_sampler)
            return sum(1 for _ in self._indices_from(epoch, offset))

        return sum(map(count, range(cursor["epoch"], epochs))) if epochs > cursor["epoch"] else -1

    def _indices(self, epoch: int) -> Iterator[list[Any]]:
        """Yield an epoch's index batches. Reseed for each, since other code draws in between."""
        for generator, seed in self._generators:
            generator.manual_seed(derive(seed, epoch))
        seed_host(seed := derive(self.seed, "sampler", epoch))
        self._sampler_generators.seed(seed)
        for sampler in self._samplers:
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(epoch)
        batches = iter(self._batch_sampler)
        for number in itertools.count():
            seed_host(seed := derive(self.seed, "sampler", epoch, number))
            self._sampler_generators.seed(seed)
            if (batch := next(batches, None)) is None:
                return
            yield [operator.index(i) if hasattr(i, "__index__") else i for i in batch]

    def _indices_from(self, epoch: int, offset: int) -> Iterator[list[Any]]:
        for batch in self._indices(epoch):
            if offset < len(batch):
                yield batch[offset:]
            offset = max(0, offset - len(batch))

    def stream_generators(self) -> list[OwnGenerators]:
        return [self._sampler_generators]

    def reserved_generators(self) -> list[Any]:
        return [generator for generator, _ in self._generators]

    def _sample_keys(self) -> Sequence[Any]:
        """A sampler may yield keys of any type. Only integers and strings survive JSON."""
        batches = list(itertools.islice(self._indices(0), _PROBED_BATCHES))
        keys = [key for batch in batches for key in batch]
        if all(isinstance(key, int) for key in keys):
            return super()._sample_keys()
        return [key for key in keys if isinstance(key, str)]

    def size_after(self, cursor: Cursor) -> None:
        """Always None: the ranks must communicate in every step, to compare their samplers."""

    def _epoch_batches(
        self, epoch: int, offset: int, should_load: Iterator[bool]
    ) -> Iterator[LocalBatch]:
        for indices in self._indices_from(epoch, offset):
            if next(should_load):
                yield self._load_sampled(epoch, offset, indices)
            offset += len(indices)
        if not offset:
            raise Failure(f"the DataLoader gave no batch in epoch {epoch + 1}.")

    def _load_sampled(self, epoch: int, offset: int, indices: list[Any]) -> LocalBatch:
        micro_batches, size = [], len(indices)
        for part in replace(self.split, batch_size=size).micro_batches(size):
            found, first = indices[part.start : part.stop], offset + part.start
            micro_batches.append(self.micro_batch(self._fetch(found, epoch, first), part))
        checksum = sample_checksum(repr(indices)) if self.split.ranks > 1 else 0
        after = {"epoch": epoch, "offset": offset + size}
        return LocalBatch(micro_batches, size, offset, after, checksum)
