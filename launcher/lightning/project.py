"""Build and set up a LightningModule and its data, in the order that Lightning's Trainer uses."""

import random
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from launcher.base.errors import Refusal, Unsupported
from launcher.lightning.hooks import check_hooks, manual_optimization, overrides
from launcher.lightning.internals import package_of
from launcher.lightning.trainer import TrainerView
from launcher.records.plan import Plan
from launcher.targets import Target

HeldOut = tuple[int | None, int, Any]
"""An evaluation batch: `dataloader_idx` (None with one loader), `batch_idx` and the batch."""


class LightningProject:
    """The user's LightningModule and DataModule, with the `TrainerView` that both see.

    The `Lightning` recipe builds it on first use. It seeds as `seed_everything(seed)` does, so the
    initial weights are the same as in the user's own script.
    """

    def __init__(
        self, module: Target, datamodule: Target | None, plan: Plan, ignored: Sequence[str]
    ) -> None:
        seed = plan.settings.seed
        random.seed(seed)
        np.random.seed(seed % 2**32)
        torch.manual_seed(seed)
        self.datamodule = datamodule.bind()() if datamodule else None
        self.module = module.bind()()
        self._rng_states = random.getstate(), np.random.get_state(), torch.get_rng_state()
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
        self._hook_owners = [owner for owner in (self.datamodule, self.module) if owner is not None]
        for owner in self._hook_owners:
            owner.trainer = self.trainer
        self._is_set_up = False

    def call_both(self, hook: str, *arguments: Any) -> None:
        """Call a hook on the DataModule, if there is one, and then on the module."""
        for owner in self._hook_owners:
            getattr(owner, hook)(*arguments)

    def prepare_node(self) -> None:
        """Honour `prepare_data_per_node`, for nodes that do not share a disk."""
        for owner in self._hook_owners:
            if owner.prepare_data_per_node:
                owner.prepare_data()

    def set_up(self) -> None:
        if self._is_set_up:
            return
        self._is_set_up = True
        # Only rank 0 has called `prepare_data`, so restore the RNG states to keep the ranks equal.
        random.setstate(self._rng_states[0])
        np.random.set_state(self._rng_states[1])
        torch.set_rng_state(self._rng_states[2])
        self.call_both("setup", "fit")
        self.module.configure_model()

    def data_hook(self, name: str) -> Callable[..., Any] | None:
        """Return the DataModule's override of a method, or else the module's, or None."""
        owner = next((each for each in self._hook_owners if overrides(type(each), name)), None)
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

    def held_out_loaders(self, hook: str) -> list[Any]:
        """Call `val_dataloader` or `test_dataloader`, and return the loaders as a list."""
        load = self.data_hook(hook)
        given = self.trainer.val_dataloaders = load and load()
        loaders = list(given.values()) if isinstance(given, Mapping) else given
        if loaders is None or (isinstance(loaders, list | tuple) and not loaders):
            return []
        is_several = isinstance(loaders, list | tuple) and isinstance(loaders[0], DataLoader)
        return list(loaders) if is_several else [loaders]
