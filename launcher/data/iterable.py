"""The source for an `IterableDataset` that is read as a single stream."""

import itertools
from collections.abc import Iterator
from functools import cached_property
from typing import Any

from launcher.base.errors import Failure
from launcher.data.checksums import sample_checksum
from launcher.data.data_fingerprint import (
    MAX_STREAM_SAMPLES,
    changed_data,
    check_fingerprint,
    digests_of,
)
from launcher.data.generators import OwnGenerators
from launcher.data.seeding import derive, seed_host
from launcher.data.sources import Cursor, LocalBatch, SequenceSource, too_few_samples_message

_FULLY_CHECKED_BATCHES = 2  # after these, ranks compare only one sample of each batch


class IterableSource(SequenceSource):
    """Every rank reads the full stream with the same seeds, and keeps its share of each batch.

    A resume reads the stream again from the start of the epoch, and skips to its offset.
    """

    @cached_property
    def _generators(self) -> OwnGenerators:
        return OwnGenerators({"data": self.data})

    def stream_generators(self) -> list[OwnGenerators]:
        return [self._generators]

    def workers(self, asked: int) -> int:
        return min(asked, 1)

    def _count_samples(self) -> int:
        return self._length() or sum(1 for _ in self._read(0))

    def steps_left(self, cursor: Cursor, epochs: int) -> int:
        left = super().steps_left(cursor, epochs)
        if left <= 0 and self._checks_data:  # no batch will be loaded, so check the data here
            self._set_epoch(cursor["epoch"])
            self._stream_from(cursor["epoch"], cursor["offset"])
        return left

    def _epoch_batches(
        self, epoch: int, offset: int, should_load: Iterator[bool]
    ) -> Iterator[LocalBatch]:
        stream = self._stream_from(epoch, offset)
        fully_checked_until = offset + _FULLY_CHECKED_BATCHES * self.split.batch_size
        while samples := list(itertools.islice(stream, self.split.batch_size)):
            if self.drops_last and len(samples) < self.split.batch_size:
                if offset:
                    return
                raise Failure(too_few_samples_message(len(samples), self.split.batch_size))
            checked = samples if offset < fully_checked_until else samples[-1]
            checksum = sample_checksum(checked) if self.split.ranks > 1 else 0  # before `collate`
            fingerprint = None
            if self.is_training and offset == 0:
                fingerprint = self._make_fingerprint(
                    epoch, range(len(samples)), digests_of(samples[:MAX_STREAM_SAMPLES])
                )
            micro_batches = []
            for part in self.split.micro_batches(len(samples)):
                seed_host(derive(self.seed, "collate", epoch, offset + part.start))
                batch = self._collate(samples[part.start : part.stop])
                micro_batches.append(self.micro_batch(batch, part))
            after = {"epoch": epoch, "offset": offset + len(samples)}
            yield LocalBatch(micro_batches, len(samples), offset, after, checksum, fingerprint)
            offset += len(samples)
        if offset == 0:
            raise Failure(
                f"{type(self.data).__name__} gave no samples in epoch {epoch + 1}.\n"
                "Its __iter__ must start from the beginning each time that it is called."
            )

    def _stream_from(self, epoch: int, offset: int) -> Iterator[Any]:
        """Skip to `offset`. On a resume, check the skipped samples against the fingerprint."""
        stream, fingerprint, consumed = self._read(epoch), self._expected_fingerprint, 0
        is_checked = self._checks_data
        if offset and fingerprint and fingerprint["epoch"] == epoch:

            def head(stream: Iterator[Any]) -> list[Any]:
                with self._at_step(fingerprint["step"]):
                    return list(itertools.islice(stream, len(fingerprint["places"])))

            consumed = len(samples := head(stream))
            is_checked = check_fingerprint(fingerprint, samples, lambda: head(self._read(epoch)))
            if not is_checked:  # the check reopened the stream, which may have broken this iterator
                stream, consumed = self._read(epoch), 0
        consumed += sum(1 for _ in itertools.islice(stream, offset - consumed))
        if is_checked and consumed < offset:
            raise changed_data(
                f"the run had read {offset} samples, and it now ends after {consumed}"
            )
        return stream

    def _read(self, epoch: int) -> Iterator[Any]:
        seed_host(derive(self.seed, epoch))
        self._generators.seed(derive(self.seed, epoch))
        with self._worker_context():
            stream = iter(self.data)
        for index in itertools.count():
            seed_host(derive(self.seed, epoch, index))
            try:
                with self._worker_context():
                    sample = next(stream)
            except StopIteration:
                return
            yield sample
