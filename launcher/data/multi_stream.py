"""The source for `Streams`: training data in several iterable parts, such as one for each file.

Each epoch assigns the parts to readers, and each reader fills a fixed slice of the slots in the
global batch. A rank runs only the readers that fill its own slots. An exhausted reader leaves its
slots empty, and the epoch ends when all are exhausted. No rank can tell that alone, so the ranks
all-gather their readers' progress after each batch.
"""

import itertools
import os
from collections.abc import Iterator, Sequence, Sized
from contextlib import closing
from functools import partial
from typing import Any

import numpy as np

from launcher.base.errors import Failure, Refusal
from launcher.base.notices import notice
from launcher.data.checksums import sample_checksum
from launcher.data.data_fingerprint import lost_place
from launcher.data.generators import OwnGenerators
from launcher.data.hugging_face import first_samples
from launcher.data.order import Permutation, Split
from launcher.data.seeding import derive, seed_host
from launcher.data.sources import Cursor, Load, LocalBatch, Source
from launcher.data.stream_reader import ReaderPosition, StreamReader
from launcher.distributed.world import World
from launcher.recipe import Recipe
from launcher.streams import Streams

_COUNTED_AT_ONCE = 64

ReaderProgress = dict[int, tuple[int, ReaderPosition]]
"""For each of a rank's readers: the samples that it added to a batch, and its new position."""


class MultiStreamSource(Source):
    """Splits the reading of a `Streams` between ranks, in an order that ignores the world size.

    Its cursor holds every reader's `ReaderPosition`, under the key "lanes". `single_stream` is the
    same data read as one stream, which is how a run of release 0.1 read it and so resumes it.
    """

    single_stream: Source | None = None

    def __init__(
        self, recipe: Recipe, data: Streams, split: Split, seed: int, shuffle: bool, world: World
    ) -> None:
        super().__init__(recipe, data, split, seed)
        self._parts, self._shuffle, self._world = data.parts, shuffle, world
        self._generators = [OwnGenerators({"part": part}) for part in self._parts]
        # Use a divisor of the batch size: readers with equal slices finish at about the same time.
        most = min(len(self._parts), split.batch_size)
        self._reader_count = max(n for n in range(1, most + 1) if split.batch_size % n == 0)
        self._slice_size = split.batch_size // self._reader_count
        if self._reader_count < min(split.ranks, most):
            notice(
                f"the batch size has no large divisor up to the {len(self._parts)} parts, so only "
                f"{self._reader_count} are read at once, and several ranks read each."
            )
        check_same_parts(self._parts, seed, world)

    def start_of_epoch(self, epoch: int) -> Cursor:
        readers = [list(ReaderPosition())] * self._reader_count
        return {"epoch": epoch, "offset": 0, "parts": len(self._parts), "lanes": readers}

    def resumed_at(self, cursor: Cursor) -> Source:
        if "lanes" not in cursor and self.single_stream:
            self.single_stream.train(self.drops_last)
            return self.single_stream.resumed_at(cursor)
        if cursor.get("parts") != len(self._parts):
            raise lost_place(
                f"had {cursor.get('parts', 'no')} parts, and now has {len(self._parts)}"
            )
        if len(cursor["lanes"]) != self._reader_count:
            raise Refusal(
                f"the run has read {len(cursor['lanes'])} parts at once, and this train.batch_size "
                f"would read {self._reader_count}.\nChange it back, or use checkpoint.init_from."
            )
        return self

    def stream_generators(self) -> list[OwnGenerators]:
        return self._generators

    def _open_reader(self, numbers: list[int], epoch: int, start: ReaderPosition) -> StreamReader:
        return StreamReader(self._parts, self._generators, numbers, self.seed, epoch, start)

    def workers(self, asked: int) -> int:
        return min(asked, 1)

    def _assign_parts(self, epoch: int) -> list[list[int]]:
        return assign_parts(len(self._parts), self._reader_count, self.seed, epoch, self._shuffle)

    def steps_left(self, cursor: Cursor, epochs: int) -> int:
        """Counting may read the data, so later epochs are counted only if the first two differ."""
        numbers = range(cursor["epoch"], epochs)
        counted = [self._part_lengths(epoch) for epoch in numbers[:2]]
        counted += [
            counted[0] if counted[0] == counted[1] else self._part_lengths(e) for e in numbers[2:]
        ]
        starts = [cursor, *map(self.start_of_epoch, numbers[1:])]
        return sum(map(self._steps_in_epoch, starts, counted)) if numbers else -1

    def _part_lengths(self, epoch: int) -> dict[int, int]:
        def length(number: int) -> int:
            if isinstance(part := self._parts[number], Sized) and not hasattr(part, "set_epoch"):
                return len(part)
            reader = self._open_reader([number], epoch, ReaderPosition())
            return sum(map(len, iter(partial(reader.take, _COUNTED_AT_ONCE), [])))

        world = self._world
        local = {n: length(n) for n in range(world.rank, len(self._parts), world.size)}
        return {number: count for each in world.gather(local) for number, count in each.items()}

    def _steps_in_epoch(self, start: Cursor, lengths: dict[int, int]) -> int:
        readers = zip(self._assign_parts(start["epoch"]), start["lanes"], strict=True)
        left = [
            sum(lengths[number] for number in numbers[finished:]) - samples
            for numbers, (finished, samples, _) in readers
        ]
        return int(
            min(left) // self._slice_size if self.drops_last else -(-max(left) // self._slice_size)
        )

    def batches(
        self, cursor: Cursor, epochs: int | None, worker: int = 0, workers: int = 1
    ) -> Iterator[LocalBatch]:
        """Yield this rank's samples for the rest of one epoch. It may run in a loader worker.

        Each batch's cursor holds only a `ReaderProgress`. `_next_synced_batch` turns that into the
        real cursor, size and offsets.
        """
        epoch, size = cursor["epoch"], self.split.batch_size
        self._set_epoch(epoch)
        slot_ranges = self.split.micro_batches(size)
        is_single_rank = self._world.size == 1  # under `verify`, it may emulate one of several
        slots = range(size) if is_single_rank else itertools.chain(*slot_ranges)
        assigned = self._assign_parts(epoch)
        readers = {
            n: self._open_reader(assigned[n], epoch, ReaderPosition(*cursor["lanes"][n]))
            for n in sorted({slot // self._slice_size for slot in slots})
        }
        while any(
            (taken := {n: reader.take(self._slice_size) for n, reader in readers.items()}).values()
        ):
            by_slot = {
                n * self._slice_size + k: s for n, each in taken.items() for k, s in enumerate(each)
            }
            progress = {n: (len(taken[n]), reader.position()) for n, reader in readers.items()}
            micro_batches = []
            for slot_range in slot_ranges:
                if filled := [slot for slot in slot_range if slot in by_slot]:
                    first = progress[filled[0] // self._slice_size][1]
                    seed_host(derive(self.seed, "collate", epoch, filled[0], *first[:2]))
                    batch = self._collate([by_slot[slot] for slot in filled])
                    micro_batches.append(
                        self.micro_batch(batch, range(filled[0], filled[0] + len(filled)))
                    )
            yield LocalBatch(micro_batches, 0, 0, {"report": progress})

    def load_batches(self, load: Load, start: Cursor, epochs: int | None) -> Iterator[LocalBatch]:
        cursor, count = start, 0
        for epoch in itertools.islice(itertools.count(start["epoch"]), epochs):
            cursor = cursor if epoch == start["epoch"] else self.start_of_epoch(epoch)
            with closing(load(cursor, 1, count)) as local_batches:
                while batch := self._next_synced_batch(local_batches, cursor):
                    yield batch
                    cursor, count = batch.cursor, count + 1
            if not cursor["offset"]:
                raise Failure(
                    f"the Streams gave no batch in epoch {epoch + 1}.\nEach part must start from "
                    "its beginning each time; under train.drop_last, none may be short of samples."
                )

    def _next_synced_batch(
        self, local_batches: Iterator[LocalBatch], before: Cursor
    ) -> LocalBatch | None:
        """Load the next batch and all-gather the readers' progress. Return None at epoch end."""
        try:
            local = next(local_batches, LocalBatch([], 0, 0, {"report": {}}))
        except (Exception, SystemExit):
            self._world.gather(None)
            raise
        reports: list[ReaderProgress | None] = self._world.gather(local.cursor["report"])
        if None in reports:  # another rank has failed, which the step's synchronisation reports
            return LocalBatch([], 0, 0, before)
        progress = {reader: each for rank in reports for reader, each in (rank or {}).items()}
        counts = [
            progress[reader][0] if reader in progress else 0 for reader in range(self._reader_count)
        ]
        size = sum(counts)
        if not size:
            return None
        if self.drops_last and size < self.split.batch_size:
            if self._slice_size in counts:
                notice(
                    "train.drop_last ends each epoch as the first reader runs out of parts, and "
                    "the other readers' last samples are left out. Parts of equal length lose the "
                    "fewest."
                )
            return None
        # Remove the empty slots from the offsets, so that each counts the samples before it.
        compacted = [
            micro._replace(
                offset=sum(counts[: micro.offset // self._slice_size])
                + micro.offset % self._slice_size
            )
            for micro in local.micro_batches
        ]
        readers = [
            list(progress[n][1]) if n in progress else old for n, old in enumerate(before["lanes"])
        ]
        after = {**before, "offset": before["offset"] + size, "lanes": readers}
        return LocalBatch(compacted, size, before["offset"], after, samples=local.samples)


def assign_parts(count: int, readers: int, seed: int, epoch: int, shuffle: bool) -> list[list[int]]:
    """Return, for each reader, the numbers of the parts that it reads in an epoch."""
    order = Permutation(count, derive(seed, epoch))[0:count] if shuffle else np.arange(count)
    return [order[reader::readers].tolist() for reader in range(readers)]


def check_same_parts(parts: Sequence[Any], seed: int, world: World) -> None:
    """All ranks must call it."""
    if world.size == 1:
        return
    seed_host(seed)
    identities = [first_samples(parts[0]), list(map(_identity, parts))]
    if len(set(world.gather(sample_checksum(identities)))) > 1:
        raise Refusal(
            "the recipe gives each rank other parts, or the same in another order.\nGive all "
            "of them, sorted, and give any shuffle a seed: the launcher does the splitting."
        )


def _identity(part: Any) -> list[Any]:
    """Return the attributes that identify a part without reading it, such as its file name."""
    values = vars(part).values() if hasattr(part, "__dict__") else [part]
    return [
        os.fspath(value) if isinstance(value, os.PathLike) else value
        for value in values
        if isinstance(value, str | int | list | tuple | os.PathLike)
    ]
