"""The training batches of one rank, from where the run stands."""

import time
from collections.abc import Callable, Generator, Iterator, Sequence

from launcher.base.errors import Failure
from launcher.data.loader import load
from launcher.data.sources import LocalBatch, Source
from launcher.records.plan import Plan
from launcher.training.state import TrainerState


class BatchIterator(Iterator[LocalBatch]):
    """Runs a `Source` from the state's cursor on, and leaves out micro-batches of weight 0.

    `on_samples` gets the raw samples that the first batches bring, for the `SplitCheck`.
    """

    def __init__(
        self,
        plan: Plan,
        source: Source,
        state: TrainerState,
        pin_memory: bool,
        on_samples: Callable[[Sequence[bytes]], None],
    ) -> None:
        self.source = source
        self.seconds_waited = 0.0
        self._state, self._on_samples = state, on_samples
        self._workers, self._pin_memory = plan.train.workers, pin_memory
        # The search for a micro-batch size reads a stream again for each size that it tries.
        self._rechecks_data = plan.train.finds_micro_batch and plan.checkpoint.check_data
        self._batches, self._is_reloaded = self._load(), False
        # A resume loads its first batch at once, so that changed data is refused early.
        is_resumed = 0 < state.step < state.last_step
        self._ahead = [next(self._batches)] if is_resumed else []

    @property
    def step(self) -> int:
        """The step that the next batch is for."""
        return self._state.step + 1

    def __next__(self) -> LocalBatch:
        began = time.perf_counter()
        if self._is_reloaded:
            self._check_size()
        batch = self._ahead.pop() if self._ahead else next(self._batches)
        self.seconds_waited += time.perf_counter() - began
        if batch.samples:
            self._on_samples(batch.samples)
        if not self.source.weighs:
            return batch
        return batch._replace(micro_batches=[m for m in batch.micro_batches if m.weight])

    def reload(self) -> None:
        """Discard what has been prefetched, since the data set or the split may have changed."""
        self.close()
        self._batches, self._ahead, self._is_reloaded = self._load(), [], True

    def restart_at(self, epoch: int) -> None:
        """Move the run's cursor to the start of an epoch, and load from there."""
        self._state.cursor = self.source.start_of_epoch(epoch)
        self.reload()

    def close(self) -> None:
        self._batches.close()

    def _check_size(self) -> None:
        """The order of an indexed data set, and the run's length, follow from its first size."""
        source, self._is_reloaded = self.source, False
        if source.size is not None and (size := len(source.data)) != source.size:
            raise Failure(
                f"the training data had {source.size} samples, and a callback has made that "
                f"{size}.\nKeep its length, and change what its samples are; or use an "
                "IterableDataset with train.steps."
            )

    def _load(self) -> Generator[LocalBatch, None, None]:
        if self._rechecks_data and self.source.size is None:
            self.source.expect(self._state.data_fingerprint)
        return load(
            self.source,
            self._state.cursor,
            epochs=None,
            first_step=self.step,
            workers=self._workers,
            pin=self._pin_memory,
        )
