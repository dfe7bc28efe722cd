"""Iterate over a `Source`, in this process or in `train.workers` background processes."""

import gc
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from launcher.base import signals
from launcher.base.descriptors import unshare_files
from launcher.base.errors import Failure, Refusal
from launcher.data.sources import Cursor, LocalBatch, Source

_BATCHES_WITH_SAMPLES = 3  # more than one, since the first may be an epoch's short last batch


@dataclass
class _SourceDataset(IterableDataset[LocalBatch | Refusal | Failure]):
    """Adapts a source to `IterableDataset`, so that torch's `DataLoader` can run the workers."""

    source: Source
    start: Cursor
    epochs: int | None
    first_step: int | None

    def __iter__(self) -> Iterator[LocalBatch | Refusal | Failure]:
        try:
            yield from self.batches()
        except (Refusal, Failure) as error:  # a DataLoader would bury its message in a traceback
            yield error

    def batches(self) -> Iterator[LocalBatch]:
        info = get_worker_info()
        worker, workers = (info.id, info.num_workers) if info else (0, 1)
        batches = self.source.batches(self.start, self.epochs, worker, workers)
        batches = self.source.with_samples(batches, _BATCHES_WITH_SAMPLES * (worker == 0))
        if self.first_step is None:
            yield from batches
            return
        # While a batch loads, `recipe.step` is the step that will consume it, even in a worker.
        step = self.source.recipe.step = self.first_step + worker
        for batch in batches:
            yield batch
            step = self.source.recipe.step = step + workers


def load(
    source: Source,
    start: Cursor,
    *,
    epochs: int | None,
    first_step: int | None,
    workers: int,
    pin: bool,
) -> Generator[LocalBatch, None, None]:
    """Yield this rank's batches from `start` on. `first_step` is the first batch's step."""

    def run(cursor: Cursor, epochs: int | None, done: int) -> Generator[LocalBatch, None, None]:
        step = None if first_step is None else first_step + done
        return _run(_SourceDataset(source, cursor, epochs, step), source.workers(workers), pin)

    yield from source.load_batches(run, start, epochs)


def _run(batches: _SourceDataset, workers: int, pin: bool) -> Generator[LocalBatch, None, None]:
    if not workers:
        yield from batches.batches()
        return
    loader = DataLoader(
        batches,
        batch_size=None,
        collate_fn=lambda batch: batch,
        num_workers=workers,
        pin_memory=pin,
        multiprocessing_context="fork",
        worker_init_fn=_start_worker,
    )
    # A stop signal must not kill a worker in mid-step, so workers inherit a mask that blocks it.
    with signals.blocked(), _gc_disabled():
        running = iter(loader)
    for item in running:
        if isinstance(item, Exception):
            raise item
        yield item


@contextmanager
def _gc_disabled() -> Iterator[None]:
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _start_worker(number: int) -> None:
    # Never collect objects inherited from the rank. Freeing a process group, for example, joins
    # threads that a forked process does not have, which hangs or crashes.
    gc.freeze()
    gc.enable()
    signals.die_with_parent()
    unshare_files()  # forked workers share file offsets, and would read each other's samples
