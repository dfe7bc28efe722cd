"""Read some of the parts of a `Streams` one after another, from a resumable position."""

import itertools
import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from launcher.data.data_fingerprint import changed_data
from launcher.data.generators import OwnGenerators
from launcher.data.hugging_face import state_omits_shuffle_buffer
from launcher.data.seeding import derive, host_state, seed_host
from launcher.streams import fresh_part

_END = object()


class ReaderPosition(NamedTuple):
    """How far a `StreamReader` has read in its epoch. Checkpoints store it as JSON."""

    finished: int = 0  # the number of parts that it has finished
    samples: int = 0  # the number of samples that it has read from the current part
    state: str | None = None  # JSON text: a sample count, and the part's `state_dict` at that count


class StreamReader:
    """Reads the parts with the given `numbers`, to fill one slice of `MultiStreamSource`'s batches.

    It resumes a part through `load_state_dict` if it can, and otherwise by skipping samples. A part
    that draws random numbers as it starts may be shuffling itself, so a resume must start it with
    the epoch's original seed. That is the wrong seed for the first sample after the resume, so such
    a part's state is saved one sample early, and that sample is discarded.
    """

    def __init__(
        self,
        parts: Sequence[Any],
        generators: Sequence[OwnGenerators],
        numbers: Sequence[int],
        seed: int,
        epoch: int,
        start: ReaderPosition,
    ) -> None:
        self._generators = generators  # one set for each part
        self._parts, self._numbers, self._seed, self._epoch = parts, numbers, seed, epoch
        self._finished, self._samples, self._state = start
        self._seekable: Any = None  # the open part, if its `state_dict` is usable
        self._starts_with_rng = False
        self._stream: Iterator[Any] | None = None

    def take(self, count: int) -> list[Any]:
        """Return the next `count` samples, or fewer once the last part is exhausted."""
        taken: list[Any] = []
        while len(taken) < count and self._finished < len(self._numbers):
            self._stream = self._stream or self._open(self._numbers[self._finished])
            if len(taken) == count - 1 and self._samples and self._starts_with_rng:
                self._save_state()
            if (sample := next(self._stream, _END)) is _END:
                self._finished, self._samples = self._finished + 1, 0
                self._seekable = self._stream = self._state = None
            else:
                taken.append(sample)
                self._samples += 1
        if not self._starts_with_rng:
            self._save_state()
        return taken

    def position(self) -> ReaderPosition:
        return ReaderPosition(self._finished, self._samples, self._state)

    def _save_state(self) -> None:
        if self._seekable is not None:
            self._state = None
            with suppress(TypeError, ValueError):  # not JSON, so a resume skips samples instead
                self._state = json.dumps([self._samples, self._seekable.state_dict()])

    def _open(self, number: int) -> Iterator[Any]:
        self._generators[number].seed(derive(self._seed, self._epoch, number))
        part, first = fresh_part(self._parts[number]), 0
        has_state = hasattr(part, "state_dict") and hasattr(part, "load_state_dict")
        self._seekable = part if has_state and not state_omits_shuffle_buffer(part) else None
        seed_host(derive(self._seed, self._epoch, number))
        if hasattr(part, "set_epoch"):
            part.set_epoch(self._epoch)
        if self._state is not None:
            first, state = json.loads(self._state)
            part.load_state_dict(state)
        self._starts_with_rng = 0 < first < self._samples
        stream = self._seeded(part, number, first)
        consumed = first + sum(1 for _ in itertools.islice(stream, self._samples - first))
        if consumed < self._samples:
            raise changed_data(
                f"part {number} had {self._samples} samples or more, and has {consumed}"
            )
        return stream

    def _seeded(self, part: Any, number: int, first: int) -> Iterator[Any]:
        seed_host(derive(self._seed, self._epoch, number, 0 if self._starts_with_rng else first))
        before = host_state()
        sample = next(stream := iter(part), _END)
        if not first:
            self._starts_with_rng = host_state() != before
        for index in itertools.count(first + 1):
            if sample is _END:
                return
            yield sample
            seed_host(derive(self._seed, self._epoch, number, index))
            sample = next(stream, _END)
