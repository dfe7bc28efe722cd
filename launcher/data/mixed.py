"""The source for a `Mixture`. Every rank works out the whole batch, and loads its own places."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from launcher.base.errors import Failure, Refusal, some
from launcher.data.apportioning import apportion, interleave
from launcher.data.data_fingerprint import changed_data, lost_place
from launcher.data.generators import OwnGenerators
from launcher.data.mixture_members import (
    Draw,
    IndexedMember,
    LostReader,
    Member,
    StreamMember,
)
from launcher.data.order import Split
from launcher.data.seeding import derive, seed_host
from launcher.data.sources import Cursor, LocalBatch, Source
from launcher.mixture import Mixture
from launcher.recipe import Recipe


class MixtureSource(Source):
    """Fills each batch from several sources. It is one endless epoch, and no batch is short.

    Its cursor has, under "sources", each one's `position`, the samples `taken` from it, and its
    `credit` (see apportioning.py). So a resume reads nothing again, but for a stream's open parts.
    """

    def __init__(
        self, recipe: Recipe, data: Mixture, members: Sequence[Member], split: Split, seed: int
    ) -> None:
        super().__init__(recipe, data, split, seed)
        self._members = members
        self._indexed = {m.name: m.source for m in members if isinstance(m, IndexedMember)}
        self._streams = [member for member in members if isinstance(member, StreamMember)]

    def start_of_epoch(self, epoch: int) -> Cursor:
        sources = {m.name: {"position": m.start(), "taken": 0, "credit": 0} for m in self._members}
        return {"epoch": 0, "offset": 0, "sources": sources}

    def resumed_at(self, cursor: Cursor) -> Source:
        if "sources" not in cursor:
            raise lost_place("was no Mixture")
        for member in (m for m in self._members if m.name in cursor["sources"]):
            member.check(cursor["sources"][member.name]["position"])
        return self

    def steps_left(self, cursor: Cursor, epochs: int) -> int:
        raise Refusal(
            "train.epochs is set, and each source of a Mixture has epochs of its own.\n"
            "Give the run's length with train.steps."
        )

    def size_after(self, cursor: Cursor) -> int | None:
        return None if self.weighs or self._streams else self.split.batch_size

    def workers(self, asked: int) -> int:
        return 0 if self._streams else asked

    def parts(self) -> list[Source]:
        return list(self._indexed.values())

    def stream_generators(self) -> list[OwnGenerators]:
        return [group for member in self._streams for group in member.generators]

    def data_fingerprint(self) -> Any:
        """One for each source, by name. A stream has none."""
        indexed = {name: source.data_fingerprint() for name, source in self._indexed.items()}
        return dict.fromkeys(self.data.sources) | indexed

    def expect(self, fingerprint: Any) -> None:
        if fingerprint is None:
            return
        if fingerprint.keys() != self.data.sources.keys():
            raise changed_data(f"its sources were {some(fingerprint)}")
        for name, source in self._indexed.items():
            source.expect(fingerprint[name])

    def metrics(self, cursor: Cursor) -> dict[str, float]:
        states = [(member, cursor["sources"][member.name]) for member in self._members]
        shares = {f"share/{m.name}": state["taken"] / cursor["offset"] for m, state in states}
        return shares | {f"epochs/{m.name}": m.epochs(state["position"]) for m, state in states}

    def batches(
        self, cursor: Cursor, epochs: int | None, worker: int = 0, workers: int = 1
    ) -> Iterator[LocalBatch]:
        """A worker follows every step's cursor, and loads the batches whose turn is its own."""
        first_step = self.recipe.step - worker
        cursor = {**cursor, "sources": self.start["sources"] | cursor["sources"]}
        for number in itertools.count():
            try:
                batch = self._next(cursor, first_step + number, number % workers == worker)
            except LostReader:  # which the step's synchronisation reports
                batch = LocalBatch([], 0, 0, cursor)
            if number % workers == worker:
                yield batch
            cursor = batch.cursor

    def _next(self, cursor: Cursor, step: int, is_loaded: bool) -> LocalBatch:
        size, offset, states = self.split.batch_size, cursor["offset"], dict(cursor["sources"])
        before = [states[member.name]["credit"] for member in self._members]
        counts, credits = apportion(size, self._weights_at(step), before)
        sources, numbers = interleave(counts)
        parts = self.split.micro_batches(size) if is_loaded else []
        ranks = _ranks_of_places(self.split)
        is_own = (ranks == self.split.rank) & is_loaded
        samples: dict[int, Mapping[int, Any]] = {}
        # The streams come first, so that a rank whose own sample fails has left their collectives.
        for n, member in sorted(enumerate(self._members), key=lambda m: m[1].name in self._indexed):
            state, is_its = states[member.name], sources == n
            draw = Draw(counts[n], numbers[is_its & is_own].tolist(), ranks[is_its].tolist())
            samples[n], position = member.take(state["position"], draw)
            taken = state["taken"] + counts[n]
            states[member.name] = {"position": position, "taken": taken, "credit": credits[n]}
        micro_batches = []
        for part in parts:
            places = zip(sources[part].tolist(), numbers[part].tolist(), strict=True)
            own = [(samples[source][number], source) for source, number in places]
            seed_host(derive(self.seed, "collate", offset + part.start))
            batch = self._collate(own if self.data.with_source else [each for each, _ in own])
            micro_batches.append(self.micro_batch(batch, part))
        after = {"epoch": 0, "offset": offset + size, "sources": states}
        return LocalBatch(micro_batches, size, offset, after)

    def _weights_at(self, step: int) -> list[float]:
        if callable(self.data.weights):  # so that one which draws gives all ranks the same
            seed_host(derive(self.seed, "weights", step))
        try:
            weights: list[float] = self.data.weights_at(step)
        except Refusal as error:  # the run has begun by now
            raise Failure(*error.args) from None
        return weights


@lru_cache(maxsize=1)
def _ranks_of_places(split: Split) -> NDArray[np.intp]:
    """For each place in a full batch, the rank that trains on it."""
    shares = (replace(split, rank=r).micro_batches(split.batch_size) for r in range(split.ranks))
    return np.repeat(np.arange(split.ranks), [sum(map(len, share)) for share in shares])
