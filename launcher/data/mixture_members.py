"""How each source of a `Mixture` is read: any number of samples at a time, epoch after epoch."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from launcher.base.errors import Failure
from launcher.data.data_fingerprint import lost_place
from launcher.data.generators import OwnGenerators
from launcher.data.indexed import IndexedSource
from launcher.data.multi_stream import assign_parts, check_same_parts
from launcher.data.order import Permutation
from launcher.data.seeding import derive
from launcher.data.stream_reader import ReaderPosition, StreamReader
from launcher.distributed.world import World
from launcher.streams import Streams

Position = dict[str, Any]
"""How far one source has been read, as JSON. It is the same on all ranks."""


class Draw(NamedTuple):
    """The samples that one batch takes from one source, which are numbered from 0."""

    count: int  # type: ignore[assignment]
    wanted: Sequence[int]  # by this rank
    ranks: Sequence[int]  # that each of them goes to


class Member(ABC):
    """One source of a mixture. Its order depends on the seed and its name, not on the others."""

    def __init__(self, name: str) -> None:
        self.name = name

    @abstractmethod
    def start(self) -> Position: ...

    @abstractmethod
    def check(self, position: Position) -> None:
        """Refuse a checkpoint's position if it cannot be one in this data."""

    @abstractmethod
    def take(self, position: Position, draw: Draw) -> tuple[Mapping[int, Any], Position]:
        """The samples that this rank wants, by their numbers, and the position after the draw."""

    @abstractmethod
    def epochs(self, position: Position) -> float:
        """How many times the source has been read."""


class IndexedMember(Member):
    """A map-style data set, of which a rank loads only the samples that it trains on."""

    def __init__(self, name: str, source: IndexedSource) -> None:
        super().__init__(name)
        self.source = source
        self._epoch: int | None = None
        self._order: Permutation | None = None

    def start(self) -> Position:
        return {"epoch": 0, "offset": 0}

    def check(self, position: Position) -> None:
        if "offset" not in position:
            raise lost_place(f"had a stream as its source {self.name}")

    def take(self, position: Position, draw: Draw) -> tuple[Mapping[int, Any], Position]:
        size = self.source.size
        first = position["epoch"] * size + min(position["offset"], size)
        samples = {n: self._sample(*divmod(first + n, size)) for n in draw.wanted}
        epoch, offset = divmod(first + draw.count, size)
        return samples, {"epoch": epoch, "offset": offset}

    def _sample(self, epoch: int, offset: int) -> Any:
        source = self.source
        if epoch != self._epoch:
            source.tell_epoch(epoch)
            order = Permutation(source.size, derive(source.seed, epoch))
            self._epoch, self._order = epoch, order if source.shuffle else None
        index = int(self._order[offset : offset + 1][0]) if self._order else offset
        return source.seeded_samples([index], epoch)[0]

    def epochs(self, position: Position) -> float:
        return float(position["epoch"] + position["offset"] / self.source.size)


class StreamMember(Member):
    """`Streams`, whose parts each epoch assigns to readers, which then give samples in turn.

    A source's places in the batch change from step to step, so a reader cannot stay with the rank
    that trains on its samples, as in `MultiStreamSource`. Each reader runs on one rank, which sends
    the samples on. All ranks must call `take` together, from their own processes.
    """

    def __init__(
        self, name: str, data: Streams, most_readers: int, seed: int, shuffle: bool, world: World
    ) -> None:
        super().__init__(name)
        self._parts, self._seed, self._shuffle, self._world = data.parts, seed, shuffle, world
        self._reader_count = min(len(self._parts), most_readers)
        check_same_parts(self._parts, seed, world)
        self.generators = [OwnGenerators({"part": part}) for part in self._parts]
        self._open: dict[int, StreamReader] = {}
        self._open_at: Position | None = None  # where those stand

    def start(self) -> Position:
        return self._start_of_epoch(0, self._reader_count)

    def _start_of_epoch(self, epoch: int, readers: int) -> Position:
        lanes = [list(ReaderPosition())] * readers
        return {"epoch": epoch, "parts": len(self._parts), "turn": 0, "lanes": lanes}

    def check(self, position: Position) -> None:
        if position.get("parts") != len(self._parts):
            had = f"{position.get('parts', 'no')} parts in its source {self.name}"
            raise lost_place(f"had {had}, which now has {len(self._parts)}")

    def take(self, position: Position, draw: Draw) -> tuple[Mapping[int, Any], Position]:
        if position != self._open_at:  # the loader has started again
            self._open = {}
        self._open_at = None
        read: dict[int, Any] = {}
        done, done_at_epoch_start = 0, None
        while done < draw.count:
            if live := self._live_readers(position):
                done, position = self._read_round(position, live, range(done, draw.count), read)
                continue
            if done == done_at_epoch_start:
                raise Failure(
                    f"the source {self.name} gave no sample in epoch {position['epoch'] + 1}.\n"
                    "Each of its parts must start from its beginning each time that it is read."
                )
            position = self._start_of_epoch(position["epoch"] + 1, len(position["lanes"]))
            self._open, done_at_epoch_start = {}, done
        self._open_at = position
        return self._delivered(read, draw) if draw.count else {}, position

    def _live_readers(self, position: Position) -> list[int]:
        """The readers that have parts left, from the one whose turn it is."""
        count, lanes = len(position["lanes"]), position["lanes"]
        in_turn = [(position["turn"] + n) % count for n in range(count)]
        return [n for n in in_turn if lanes[n][0] < len(range(n, len(self._parts), count))]

    def _read_round(
        self, position: Position, live: list[int], numbers: range, read: dict[int, Any]
    ) -> tuple[int, Position]:
        """Ask the readers for equally many samples. Those that run out leave some for a next round.

        This rank's go into `read`. Returns the number of the next sample, and the new position.
        """
        world, (each, extra) = self._world, divmod(len(numbers), len(live))
        asked = {n: each + (k < extra) for k, n in enumerate(live[: len(numbers)])}
        own = [n for n in asked if (n + self._seed) % world.size == world.rank]
        try:
            taken = {n: self._reader(position, n).take(asked[n]) for n in own}
        except (Exception, SystemExit):
            world.gather(None)
            raise
        reports = world.gather({n: (len(taken[n]), self._open[n].position()) for n in own})
        if any(report is None for report in reports):
            raise LostReader
        progress = {n: item for report in reports for n, item in report.items()}
        number, lanes = numbers.start, list(position["lanes"])
        for n in asked:
            count, lanes[n] = progress[n][0], list(progress[n][1])
            read |= dict(enumerate(taken.get(n, ()), number))
            number += count
        return number, {**position, "turn": live[extra % len(live)], "lanes": lanes}

    def _reader(self, position: Position, number: int) -> StreamReader:
        if number not in self._open:
            epoch, lanes = position["epoch"], position["lanes"]
            assigned = assign_parts(len(self._parts), len(lanes), self._seed, epoch, self._shuffle)
            self._open[number] = StreamReader(
                self._parts,
                self.generators,
                assigned[number],
                self._seed,
                epoch,
                ReaderPosition(*lanes[number]),
            )
        return self._open[number]

    def _delivered(self, read: dict[int, Any], draw: Draw) -> dict[int, Any]:
        if self._world.size == 1:
            return read
        outgoing: list[dict[int, Any]] = [{} for _ in range(self._world.size)]
        for number, sample in read.items():
            outgoing[draw.ranks[number]][number] = sample
        return {n: sample for each in self._world.exchange(outgoing) for n, sample in each.items()}

    def epochs(self, position: Position) -> float:
        """A stream's length is not known, so the current epoch counts by its finished parts."""
        finished = sum(lane[0] for lane in position["lanes"])
        return float(position["epoch"] + finished / position["parts"])


class LostReader(Exception):
    """Another rank has failed to read its part of a stream, and is going to report why."""
