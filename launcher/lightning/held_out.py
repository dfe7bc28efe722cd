"""Wrap a Lightning project's evaluation loaders as one data set whose samples are whole batches.

`Lightning.eval_data` returns it, so `validation_step` gets each batch as its loader made it.
"""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from itertools import islice
from typing import Any

from torch.utils.data import DataLoader, Dataset, IterableDataset

from launcher.data.as_worker import WorkerEmulation
from launcher.lightning.project import HeldOut

Limits = Sequence[int | None]


def batches_as_dataset(loaders: Sequence[Any], limits: Limits) -> Dataset[HeldOut]:
    """Return a data set of the loaders' batches: of each, all or as many as its limit says."""
    kind = _IndexedBatches if all(map(_is_indexed, loaders)) else _StreamedBatches
    return kind(loaders, limits)


def _is_indexed(loader: Any) -> bool:
    is_plain = type(loader) is DataLoader and loader.batch_sampler is not None
    return is_plain and not isinstance(loader.dataset, IterableDataset)


def _numbered(loaders: Sequence[Any], limits: Limits) -> Iterator[HeldOut]:
    return (
        (number if len(loaders) > 1 else None, index, batch)
        for number, loader in enumerate(loaders)
        for index, batch in enumerate(islice(loader, limits[number]))
    )


class _IndexedBatches(Dataset[HeldOut]):
    """Random access to the batches of map-style loaders, so a rank loads only its own."""

    def __init__(self, loaders: Sequence[Any], limits: Limits) -> None:
        self._loaders = loaders
        self._batches = list(_numbered([loader.batch_sampler for loader in loaders], limits))
        self._workers = [
            WorkerEmulation(each.dataset, number, each.worker_init_fn)
            if each.num_workers
            else nullcontext
            for number, each in enumerate(loaders)
        ]

    def __len__(self) -> int:
        return len(self._batches)

    def __getitem__(self, position: int) -> HeldOut:
        number, index, indices = self._batches[position]
        data, collate = (loader := self._loaders[number or 0]).dataset, loader.collate_fn
        get_many = getattr(data, "__getitems__", None)
        with self._workers[number or 0]():
            samples = get_many(indices) if get_many else [data[i] for i in indices]
        return number, index, collate(samples)


class _StreamedBatches(IterableDataset[HeldOut]):
    """The batches of loaders that can only be iterated, so every rank reads them all."""

    def __init__(self, loaders: Sequence[Any], limits: Limits) -> None:
        self._loaders, self._limits = loaders, limits

    def __iter__(self) -> Iterator[HeldOut]:
        return _numbered(self._loaders, self._limits)
