"""The batches that the plain loop trains on: undivided, or as a split run would cut them."""

import copy
import itertools
from typing import Any, NamedTuple

from torch import Tensor

from launcher.base.nested import map_tensors
from launcher.data.order import Split
from launcher.data.seeding import host_state
from launcher.data.sources import LocalBatch, MicroBatch, Source
from launcher.recipe import defines

Ranks = list[list[MicroBatch]]
"""One global batch, as each rank's micro-batches."""


class Layout(NamedTuple):
    """How a batch is split."""

    ranks: int = 1
    micro_batch_size: int | None = None

    def splits(self, source: Source) -> list[Split]:
        size = source.split.batch_size
        return [Split(size, self.micro_batch_size, rank, self.ranks) for rank in range(self.ranks)]


UNDIVIDED = Layout()


def collated_apart(source: Source, layout: Layout, count: int) -> list[Ranks]:
    """The first `count` batches, each micro-batch collated by itself as in a run."""
    ranks = [_load(source, split, count) for split in layout.splits(source)]
    return [[batch.micro_batches for batch in step] for step in zip(*ranks, strict=True)]


def cut_from_whole(source: Source, layout: Layout, count: int) -> list[Ranks]:
    """The same, but cut from the collated whole, so that a random `collate` draws alike."""

    def cut(whole: MicroBatch, rows: range) -> MicroBatch:
        def part(tensor: Tensor) -> Tensor:
            has_rows = tensor.shape[:1] == (whole.samples,)
            return tensor[rows.start : rows.stop] if has_rows else tensor

        batch = map_tensors(part, whole.batch)
        weight = source.recipe.weight(batch) if defines(source.recipe, "weight") else len(rows)
        return MicroBatch(batch, float(weight), rows.start, len(rows))

    return [
        [
            [cut(whole, rows) for rows in split.micro_batches(whole.samples)]
            for split in layout.splits(source)
        ]
        for ((whole,),) in collated_apart(source, UNDIVIDED, count)
    ]


def collate_is_random(source: Source) -> bool:
    recipe, draws = copy.copy(source.recipe), []

    def collate(samples: list[Any]) -> Any:
        before = host_state()
        batch = source.recipe.collate(samples)
        draws.append(host_state() != before)
        return batch

    vars(recipe)["collate"] = collate
    watched = copy.copy(source)
    watched.recipe = recipe
    collated_apart(watched, UNDIVIDED, 1)
    return any(draws)


def _load(source: Source, split: Split, count: int) -> list[LocalBatch]:
    """Training data goes on through its epochs, and held-out data is read once."""
    source = copy.copy(source)
    source.split = split
    batches, loaded = source.batches(source.start, None if source.is_training else 1), []
    for step in range(1, count + 1):
        if source.is_training:
            source.recipe.step = step
        loaded += list(itertools.islice(batches, 1))
    return loaded
