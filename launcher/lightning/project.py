"""A LightningModule and its data, built and set up in the order in which a Trainer would."""

import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

from launcher.base.errors import Refusal, Unsupported
from launcher.data.as_worker import WorkerEmulation
from launcher.lightning.hooks import check_hooks, manual_optimization, overrides
from launcher.lightning.internals import package_of
from launcher.lightning.trainer import TrainerView
from launcher.runs.plan import Plan
from launcher.targets import Target

HeldOut = tuple[int | None, int, Any]
"""The number of a loader if there are several, the number of a batch in it, and that batch."""


class LightningProject:
    """The weights start as they do after `seed_everything(seed)` in the user's own script."""

    def __init__(
        self, module: Target, datamodule: Target | None, plan: Plan, ignored: Sequence[str]
    ) -> None:
        seed = plan.settings.seed
        random.seed(seed)
        np.random.seed(seed % 2**32)
        torch.manual_seed(seed)
        self.datamodule = datamodule.bind()() if datamodule else None
        self.module = module.bind()()
        self._generators = random.getstate(), np.random.get_state(), torch.get_rng_state()
        check_hooks(module.key, type(self.module), "LightningModule", ignored)
        if datamodule:
            check_hooks(datamodule.key, type(self.datamodule), "LightningDataModule", ignored)
        if not self.module.automatic_optimization:
            raise manual_optimization(type(self.module))
        found = package_of(type(self.module), "LightningModule")
        assert found
        self.package = found[0]
        self.trainer = TrainerView(plan, lambda: self.train_loader)
        self.trainer.datamodule = self.datamodule
        self.trainer.model = self.trainer.lightning_module = self.module
        self._parts = [part for part in (self.datamodule, self.module) if part is not None]
        for part in self._parts:
            part.trainer = self.trainer
        self._is_set_up = False

    def call_both(self, hook: str, *arguments: Any) -> None:
        for part in self._parts:
            getattr(part, hook)(*arguments)

    def prepare_node(self) -> None:
        """As Lightning does, for nodes that each have a disk of their own."""
        for part in self._parts:
            if part.prepare_data_per_node:
                part.prepare_data()

    def set_up(self) -> None:
        if self._is_set_up:
            return
        self._is_set_up = True
        # Only rank 0 has called `prepare_data`, which must not move its generators on.
        random.setstate(self._generators[0])
        np.random.set_state(self._generators[1])
        torch.set_rng_state(self._generators[2])
        self.call_both("setup", "fit")
        self.module.configure_model()

    def data_hook(self, name: str) -> Callable[..., Any] | None:
        """The DataModule's own version of a method, or else the module's."""
        owner = next((part for part in self._parts if overrides(type(part), name)), None)
        return None if owner is None else getattr(owner, name)

    @cached_property
    def train_loader(self) -> DataLoader[Any]:
        if not (load := self.data_hook("train_dataloader")):
            raise Refusal(
                f"{type(self.module).__name__} has no train_dataloader().\n"
                "Name a DataModule that has, with recipe.datamodule._target_=..."
            )
        if not isinstance(loader := load(), DataLoader):
            raise Unsupported(
                f"train_dataloader() gave a {type(loader).__name__}, and only one DataLoader's "
                "batches can be split between ranks.\nJoin the data sets, as StackDataset does."
            )
        return loader

    def held_out(self, hook: str, most: int | None) -> Dataset[HeldOut] | None:
        """A data set of the loaders' whole batches, so that each is evaluated as it is."""
        load = self.data_hook(hook)
        given = self.trainer.val_dataloaders = load and load()
        loaders = list(given.values()) if isinstance(given, Mapping) else given
        if loaders is None or (isinstance(loaders, list | tuple) and not loaders):
            return None
        is_several = isinstance(loaders, list | tuple) and isinstance(loaders[0], DataLoader)
        loaders = list(loaders) if is_several else [loaders]
        return (_Indexed if all(map(_is_indexed, loaders)) else _Streamed)(loaders, most)


def _is_indexed(loader: Any) -> bool:
    is_plain = type(loader) is DataLoader and loader.batch_sampler is not None
    return is_plain and not isinstance(loader.dataset, IterableDataset)


def _numbered(loaders: Sequence[Any], most: int | None) -> Iterator[HeldOut]:
    batches = (
        (number if len(loaders) > 1 else None, index, batch)
        for number, loader in enumerate(loaders)
        for index, batch in enumerate(loader)
    )
    return islice(batches, most)


class _Indexed(Dataset[HeldOut]):
    """A rank loads only the batches that it evaluates."""

    def __init__(self, loaders: Sequence[Any], most: int | None) -> None:
        self._loaders = loaders
        self._batches = list(_numbered([loader.batch_sampler for loader in loaders], most))
        self._workers = [
            WorkerEmulation(each.dataset, number, each.worker_init_fn)
            if each.num_workers
            else nullcontext
            for number, each in enumerate(loaders)
        ]

    def __len__(self) -> int:
        return len(self._batches)

    def __getitem__(self, place: int) -> HeldOut:
        number, index, indices = self._batches[place]
        data, collate = (loader := self._loaders[number or 0]).dataset, loader.collate_fn
        many = getattr(data, "__getitems__", None)
        with self._workers[number or 0]():
            samples = many(indices) if many else [data[i] for i in indices]
        return number, index, collate(samples)


class _Streamed(IterableDataset[HeldOut]):
    """Every rank reads all the batches."""

    def __init__(self, loaders: Sequence[Any], most: int | None) -> None:
        self._loaders, self._most = loaders, most

    def __iter__(self) -> Iterator[HeldOut]:
        return _numbered(self._loaders, self._most)
