"""Run a source in background processes."""

from collections.abc import Generator, Iterator
from dataclasses import dataclass

from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from launcher.base import signals
from launcher.data.order import Position
from launcher.data.sources import IterableSource, Share, Source


@dataclass
class _Shares(IterableDataset[Share]):
    source: Source
    start: Position
    epochs: int | None
    first_step: int | None

    def __iter__(self) -> Iterator[Share]:
        info = get_worker_info()
        worker, workers = (info.id, info.num_workers) if info else (0, 1)
        shares = self.source.shares(self.start, self.epochs, worker, workers)
        if self.first_step is None:
            yield from shares
            return
        # While a batch is loaded, `step` is the one that it is for, in whichever process that is.
        step = self.source.recipe.step = self.first_step + worker
        for share in shares:
            yield share
            step = self.source.recipe.step = step + workers


def load(
    source: Source,
    start: Position,
    *,
    epochs: int | None,
    first_step: int | None,
    workers: int,
    pin: bool,
) -> Generator[Share, None, None]:
    shares = _Shares(source, start, epochs, first_step)
    if not workers:
        yield from shares
        return
    loader = DataLoader(
        shares,
        batch_size=None,
        collate_fn=lambda share: share,
        num_workers=1 if isinstance(source, IterableSource) else workers,
        pin_memory=pin,
        multiprocessing_context="fork",
        worker_init_fn=lambda _: signals.die_with_parent(),
    )
    # A stop signal must not kill a worker in mid-step. They inherit the block, and keep it.
    with signals.blocked():
        running = iter(loader)
    yield from running
