"""The Trainer's options that change what the loaders give, such as `limit_train_batches`."""

import itertools
from collections.abc import Iterator, Sized
from dataclasses import dataclass
from typing import Any

from torch.utils.data import (
    BatchSampler,
    DataLoader,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
)

from launcher.base.errors import Refusal

Limit = int | float | None
"""A number of batches, or as a float a share of them."""


def batch_count(key: str, limit: Limit, loader: Any) -> int | None:
    """How many of a loader's batches are used. None stands for all."""
    if not isinstance(limit, float) or limit > 1:
        return limit if limit is None else int(limit)
    if limit == 1:
        return None
    if not isinstance(getattr(loader, "dataset", loader), Sized):
        raise Refusal(f"{key}={limit} is a share, and the data has no length.\nGive a number.")
    if limit and not int(len(loader) * limit):
        raise Refusal(f"{key}={limit} leaves none of {len(loader)} batches.\nRaise it.")
    return int(len(loader) * limit)


def training_loader(loader: DataLoader[Any], limit: Limit, joined: int, shuffles: bool) -> Any:
    """A loader of the first `limit` batches, of which each `joined` in a row make one."""
    count = batch_count("recipe.trainer.limit_train_batches", limit, loader)
    if (count is None and joined == 1 and shuffles) or loader.batch_sampler is None:
        return loader
    options: dict[str, Any] = {
        name: getattr(loader, name) for name in ("collate_fn", "num_workers", "worker_init_fn")
    }
    if isinstance(data := loader.dataset, IterableDataset):
        size = loader.batch_size or 1
        data = data if count is None else _FirstSamples(data, count * size)
        return DataLoader(data, size * joined, drop_last=loader.drop_last, **options)
    batches: Any = loader.batch_sampler
    if not shuffles and isinstance(loader.sampler, RandomSampler) and loader.batch_size:
        batches = BatchSampler(SequentialSampler(data), loader.batch_size, loader.drop_last)  # type: ignore[arg-type]
    return DataLoader(data, batch_sampler=_JoinedBatches(batches, count, joined), **options)


@dataclass
class _JoinedBatches:
    batches: Any
    count: int | None
    joined: int

    @property
    def sampler(self) -> Any:
        return getattr(self.batches, "sampler", None)

    def set_epoch(self, epoch: int) -> None:
        if hasattr(self.batches, "set_epoch"):
            self.batches.set_epoch(epoch)

    def __iter__(self) -> Iterator[list[Any]]:
        batches = itertools.islice(self.batches, self.count)
        while group := list(itertools.islice(batches, self.joined)):
            yield list(itertools.chain.from_iterable(group))

    def __len__(self) -> int:
        return -(-len(range(len(self.batches))[: self.count]) // self.joined)


class _FirstSamples(IterableDataset[Any]):
    def __init__(self, data: IterableDataset[Any], count: int) -> None:
        self.data, self.count = data, count

    def __iter__(self) -> Iterator[Any]:
        return itertools.islice(self.data, self.count)
