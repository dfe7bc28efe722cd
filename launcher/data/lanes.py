"""A lane: some of the parts of a `Streams`, read one after the other."""

import copy
import itertools
import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from launcher.data.seeding import derive, seed_host
from launcher.data.witness import changed_data

_END = object()


class Position(NamedTuple):
    """How far a lane has been read. It is stored as JSON."""

    finished: int = 0  # parts
    samples: int = 0  # of the next part
    state: str | None = None  # that part's `state_dict`, as JSON text


class Lane:
    """Reads the parts that have the given numbers, from a position on."""

    def __init__(
        self, parts: Sequence[Any], numbers: Sequence[int], seed: int, epoch: int, start: Position
    ) -> None:
        self._parts, self._numbers, self._seed, self._epoch = parts, numbers, seed, epoch
        self._finished, self._samples, self._state = start
        self._part: Any = None
        self._stream: Iterator[Any] | None = None

    def take(self, count: int) -> list[Any]:
        """The next samples: fewer than `count` only at the lane's end."""
        taken: list[Any] = []
        while len(taken) < count and self._finished < len(self._numbers):
            self._stream = self._stream or self._open(self._numbers[self._finished])
            if (sample := next(self._stream, _END)) is _END:
                self._finished, self._samples = self._finished + 1, 0
                self._part = self._stream = self._state = None
            else:
                taken.append(sample)
                self._samples += 1
        return taken

    def position(self) -> Position:
        if hasattr(self._part, "state_dict") and hasattr(self._part, "load_state_dict"):
            self._state = None
            with suppress(TypeError, ValueError):  # a resume then reads up to here
                self._state = json.dumps(self._part.state_dict())
        return Position(self._finished, self._samples, self._state)

    def _open(self, number: int) -> Iterator[Any]:
        part, first = self._parts[number], 0
        if hasattr(part, "load_state_dict"):
            part = copy.copy(part)  # the next epoch must find it at its beginning
        seed_host(derive(self._seed, self._epoch, number))
        if hasattr(part, "set_epoch"):
            part.set_epoch(self._epoch)
        if self._state is not None:
            part.load_state_dict(json.loads(self._state))
            first = self._samples
        self._part, stream = part, self._seeded(iter(part), number, first)
        if (
            passed := first + sum(1 for _ in itertools.islice(stream, self._samples - first))
        ) < self._samples:
            raise changed_data(
                f"part {number} had {self._samples} samples or more, and has {passed}"
            )
        return stream

    def _seeded(self, stream: Iterator[Any], number: int, first: int) -> Iterator[Any]:
        for index in itertools.count(first):
            seed_host(derive(self._seed, self._epoch, number, index))
            if (sample := next(stream, _END)) is _END:
                return
            yield sample
