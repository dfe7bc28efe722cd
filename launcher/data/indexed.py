"""The source for a map-style data set, which has `__getitem__` and `__len__`."""

import copy
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch.utils.data import TensorDataset

from launcher.data.checksums import sample_checksum
from launcher.data.data_fingerprint import (
    DataFingerprint,
    check_fingerprint,
    digests_of,
    read_evenly_spaced,
)
from launcher.data.order import Permutation, Split
from launcher.data.seeding import derive, host_state, seed_host
from launcher.data.sources import Cursor, LocalBatch, SequenceSource
from launcher.recipe import Recipe, defines

_MANY_RANKS = 4  # from here on, a rank computes only its own slices of the permutation
_REPEATS = 3  # identical rereads after which the samples count as deterministic


class IndexedSource(SequenceSource):
    """Reads a map-style data set in a seeded order. Each rank loads only its own samples."""

    size: int
    _may_repeat = False  # if an index may recur in an epoch, seed by position instead

    def __init__(self, recipe: Recipe, data: Any, split: Split, seed: int, shuffle: bool) -> None:
        super().__init__(recipe, data, split, seed)
        self.size = len(data)
        self.shuffle = shuffle
        self._is_tensors = type(data) is TensorDataset and not defines(recipe, "collate")
        self._is_random = False
        self._is_repeatable = True

    def expect(self, fingerprint: DataFingerprint | None) -> None:
        if fingerprint is None:
            return
        self._check_length(fingerprint)
        if fingerprint["epoch"] is not None:
            self._set_epoch(fingerprint["epoch"])
        read = partial(self.seeded_samples, fingerprint["places"], fingerprint["epoch"] or 0)
        with self._at_step(fingerprint["step"]):
            check_fingerprint(fingerprint, read(), read, self.is_training)

    def data_fingerprint(self) -> DataFingerprint:
        with self._at_step(1):
            read = read_evenly_spaced(
                self._sample_keys(), lambda index, at: self.seeded_samples([index], 0, at)
            )
            return self._make_fingerprint(None, list(read), digests_of(read.values()))

    def _sample_keys(self) -> Sequence[Any]:
        return range(self.size)

    def _count_samples(self) -> int:
        return self.size

    def size_after(self, cursor: Cursor) -> int | None:
        # At the start of an epoch, the ranks may have to compare their samples.
        size = min(self.split.batch_size, self.size - cursor["offset"])
        is_new_epoch = not cursor["offset"] or size < (
            self.split.batch_size if self.drops_last else 1
        )
        return None if self.weighs or is_new_epoch else size

    def checksum_of_samples(self) -> int | None:
        def take() -> int:
            seed_host(self.seed)
            return sample_checksum(self._samples(sorted({0, self.size // 2, self.size - 1})))

        if not self._is_repeatable:
            return None
        first = take()
        self._is_repeatable = all(take() == first for _ in range(_REPEATS))
        return first if self._is_repeatable else None

    def _epoch_batches(
        self, epoch: int, offset: int, should_load: Iterator[bool]
    ) -> Iterator[LocalBatch]:
        order = Permutation(self.size, derive(self.seed, epoch)) if self.shuffle else None
        may_differ = self.split.ranks > 1 and self._set_epoch_targets()
        end = self.size - (self.split.batch_size - 1) * self.drops_last
        for start in range(offset, end, self.split.batch_size):
            if next(should_load):
                checksum = self.checksum_of_samples() if may_differ and start == offset else None
                batch = self._load(epoch, start, order)
                yield batch._replace(checksum=checksum) if checksum else batch

    def _load(self, epoch: int, offset: int, order: Permutation | None) -> LocalBatch:
        size = min(self.split.batch_size, self.size - offset)
        micro_batches = []
        for part in self.split.micro_batches(size):
            first, end = offset + part.start, offset + part.stop
            indices = self._shuffled(order, first, end)
            if self._is_tensors and self._kept_samples is None:
                batch = [tensor.index_select(0, indices) for tensor in self.data.tensors]
            else:
                batch = self._fetch(indices.tolist(), epoch, first)
            micro_batches.append(self.micro_batch(batch, part))
        return LocalBatch(micro_batches, size, offset, {"epoch": epoch, "offset": offset + size})

    def _shuffled(self, order: Permutation | None, first: int, end: int) -> torch.Tensor:
        if order is None:
            return torch.arange(first, end)
        if self.split.ranks < _MANY_RANKS:
            return torch.from_numpy(order[first:end])
        return torch.from_numpy(order.every(self.split.batch_size, first, end))

    def _fetch(self, indices: list[int], epoch: int, offset: int) -> Any:
        """Load and collate a micro-batch.

        Seeding a sample can cost more than loading it, so per-sample seeding starts only once a
        load has been seen to draw random numbers. That micro-batch is then loaded again.
        """
        if not self._is_random:
            before, kept = host_state(), copy.copy(self._kept_samples)
            batch = self._collate(self._samples(indices))
            if host_state() == before:
                return batch
            self._is_random, self._kept_samples = True, kept
        samples = self.seeded_samples(indices, epoch, offset)
        seed_host(derive(self.seed, "collate", epoch, offset))
        return self._collate(samples)

    def seeded_samples(self, indices: list[int], epoch: int, offset: int = 0) -> list[Any]:
        """Load samples, each under its own seed. `offset` is the first one's in the epoch."""
        samples = []
        for position, index in enumerate(indices, offset):
            seed_host(derive(self.seed, epoch, position if self._may_repeat else index))
            samples += self._samples([index])
        return samples

    def _samples(self, indices: list[int]) -> list[Any]:
        with self._worker_context():
            if get_many := getattr(self.data, "__getitems__", None):
                return list(get_many(indices))
            return [self.data[index] for index in indices]
