"""The batches for the plain PyTorch loop: undivided, or split as a distributed run splits them."""

import copy
import itertools
from typing import Any, NamedTuple

from torch import Tensor

from launcher.base.nested import map_tensors
from launcher.data.loader import load
from launcher.data.order import Split
from launcher.data.seeding import host_state
from launcher.data.sources import LocalBatch, MicroBatch, Source


class Batch(NamedTuple):
    """One global batch, with the micro-batches of every rank that the plain loop emulates."""

    ranks: list[list[MicroBatch]]  # each rank's micro-batches
    epoch: int = 0

    @property
    def micros(self) -> list[MicroBatch]:
        return [micro for rank in self.ranks for micro in rank]

    @property
    def samples(self) -> int:
        return sum(micro.samples for micro in self.micros)


class BatchSplit(NamedTuple):
    """How a run splits its global batch: over how many data ranks, and at what micro-batch size."""

    ranks: int = 1
    micro_batch_size: int | None = None

    def splits(self, source: Source) -> list[Split]:
        size = source.split.batch_size
        return [Split(size, self.micro_batch_size, rank, self.ranks) for rank in range(self.ranks)]


UNDIVIDED = BatchSplit()


def collate_per_micro_batch(source: Source, layout: BatchSplit, count: int) -> list[Batch]:
    """Load the first `count` batches, collating each micro-batch separately as a run does."""
    ranks = [_load(source, split, count) for split in layout.splits(source)]
    return [
        Batch([own.micro_batches for own in step], step[0].cursor["epoch"])
        for step in zip(*ranks, strict=True)
    ]


def slice_from_global_batch(source: Source, layout: BatchSplit, count: int) -> list[Batch]:
    """Collate each global batch once and slice it, so that a random `collate` ignores the split."""

    def cut(whole: MicroBatch, rows: range) -> MicroBatch:
        def part(tensor: Tensor) -> Tensor:
            has_rows = tensor.shape[:1] == (whole.samples,)
            return tensor[rows.start : rows.stop] if has_rows else tensor

        return source.micro_batch(map_tensors(part, whole.batch), rows)

    def split_up(whole: MicroBatch) -> list[list[MicroBatch]]:
        return [
            [cut(whole, rows) for rows in split.micro_batches(whole.samples)]
            for split in layout.splits(source)
        ]

    return [
        Batch(split_up(*batch.micros), batch.epoch)
        for batch in collate_per_micro_batch(source, UNDIVIDED, count)
    ]


def collate_is_random(source: Source) -> bool:
    watched, draws = copy.copy(source), []

    def collate(samples: list[Any]) -> Any:
        before = host_state()
        batch = source.collate(samples)
        draws.append(host_state() != before)
        return batch

    watched.collate = collate
    collate_per_micro_batch(watched, UNDIVIDED, 1)
    return any(draws)


def _load(source: Source, split: Split, count: int) -> list[LocalBatch]:
    """Training data goes on through its epochs, and held-out data is read once."""
    source = copy.copy(source)
    source.split = split
    epochs, first_step = (None, 1) if source.is_training else (1, None)
    batches = load(source, source.start, epochs=epochs, first_step=first_step, workers=0, pin=False)
    return list(itertools.islice(batches, count))
