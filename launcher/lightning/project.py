"""Build and set up a LightningModule and its data, in the order that Lightning's Trainer uses."""

import os
import random
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from launcher.base.errors import Refusal, Unsupported
from launcher.distributed.torch_internals.modules import keeping_slots
from launcher.framework import is_launchers
from launcher.lightning.callbacks import Callbacks, runs_callback
from launcher.lightning.hooks import check_hooks, manual_optimization, overrides
from launcher.lightning.internals import package_of, set_rank
from launcher.lightning.limits import training_loader
from launcher.lightning.options import TrainerOptions
from launcher.lightning.trainer import TrainerView
from launcher.records.plan import Plan
from launcher.running import context
from launcher.targets import Target

HeldOut = tuple[int | None, int, Any]
"""An evaluation batch: `dataloader_idx` (None with one loader), `batch_idx` and the batch."""


class LightningProject:
    """The user's LightningModule and DataModule, with the `TrainerView` that both see.

    The `Lightning` recipe builds it on first use. It seeds as `seed_everything(seed)` does, so the
    initial weights are the same as in the user's own script.
    """

    def __init__(
        self,
        module: Target,
        datamodule: Target | None,
        plan: Plan,
        options: TrainerOptions,
        ignored: Sequence[str],
    ) -> None:
        self._options, self._train = options, plan.train
        if plan.checkpoint.new_data and plan.train.epochs is not None:
            raise Refusal(
                "with checkpoint.new_data, a LightningModule cannot be told its run's length in "
                "epochs.\nGive the last step, counted from the start of the earlier run: "
                "train.steps=N, or in a project's tree trainer.max_steps=N trainer.max_epochs=-1."
            )
        seed = plan.settings.seed
        random.seed(seed)
        np.random.seed(seed % 2**32)
        torch.manual_seed(seed)
        self.datamodule = datamodule.bind()() if datamodule else None
        self.module = module.bind()()
        check_hooks(module.key, type(self.module), "LightningModule", ignored)
        callbacks = self._build_callbacks(plan, ignored)
        self._rng_states = random.getstate(), np.random.get_state(), torch.get_rng_state()
        if datamodule:
            check_hooks(datamodule.key, type(self.datamodule), "LightningDataModule", ignored)
        if not self.module.automatic_optimization:
            raise manual_optimization(type(self.module))
        found = package_of(type(self.module), "LightningModule")
        assert found
        self.package = found[0]
        self.trainer = TrainerView(plan, options, self.package, lambda: self.train_loader)
        self.trainer.callbacks = list(callbacks.values())
        self.callbacks = Callbacks(callbacks, self.trainer, self.module)
        set_rank(self.package, int(os.environ.get("RANK", 0)))
        self.trainer.datamodule = self.datamodule
        self.trainer.model = self.trainer.lightning_module = self.module
        self._hook_owners = [owner for owner in (self.datamodule, self.module) if owner is not None]
        for owner in self._hook_owners:
            owner.trainer = self.trainer
        self._is_set_up = False
        self.batch_size: int | None = None  # of the training loader's own batches, once it is built

    def _build_callbacks(self, plan: Plan, ignored: Sequence[str]) -> dict[str, Any]:
        """Those of the config, and then the module's own, which replace any of their classes."""
        targets = plan.settings.callback_targets().items()
        listed = {
            name: target.bind()()
            for name, target in targets
            if not is_launchers(target) and runs_callback(target.key, target.locate(), ignored)
        }
        for name, each in listed.items():  # a `LambdaCallback` has hooks that its class lacks
            runs_callback(f"callbacks.{name}", each, ignored)
        if "configure_callbacks" in ignored or plan.trial:
            return listed
        given = self.module.configure_callbacks() or []
        own = {
            f"@{each.state_key}": each
            for each in (given if isinstance(given, Sequence) else [given])
            if runs_callback("one of configure_callbacks()", each, ignored)
        }
        replaced = set(map(type, own.values()))
        return {name: each for name, each in listed.items() if type(each) not in replaced} | own

    def call_both(self, hook: str, *arguments: Any) -> None:
        """Call a hook on the DataModule, if there is one, and then on the module."""
        for owner in self._hook_owners:
            getattr(owner, hook)(*arguments)

    def tear_down(self, stage: str) -> None:
        if self.datamodule is not None:
            self.datamodule.teardown(stage)
        self.callbacks.call("teardown", stage)
        self.module.teardown(stage)

    def set_up_for(self, stage: str) -> None:
        """For "test" or "predict". The module keeps the layers that it has been trained with."""
        if self.datamodule is not None:
            self.datamodule.setup(stage)
        self.callbacks.call("setup", stage)
        layers = set(self.module.modules())
        with keeping_slots(self.module):
            self.module.setup(stage)
        for added in set(self.module.modules()) - layers:
            added.to(self.module.device)

    def logs_step(self) -> bool:
        return self._train.logs_at(context.step, context.total_steps or 0)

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
        if self.datamodule is not None:
            self.datamodule.setup("fit")
        self.callbacks.call("setup", "fit")
        self.module.setup("fit")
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
        options = self._options
        limit, joined = options.limit("train"), options.accumulate_grad_batches
        self.batch_size = loader.batch_size
        limited: DataLoader[Any] = training_loader(
            loader, limit, joined, not options.overfit_batches
        )
        return limited

    def held_out_loaders(self, hook: str) -> list[Any]:
        """Call `val_dataloader` or the like, and return the loaders as a list."""
        load = self.data_hook(hook)
        setattr(self.trainer, f"{hook}s", given := load and load())
        loaders = list(given.values()) if isinstance(given, Mapping) else given
        if loaders is None or (isinstance(loaders, list | tuple) and not loaders):
            return []
        is_several = isinstance(loaders, list | tuple) and isinstance(loaders[0], DataLoader)
        return list(loaders) if is_several else [loaders]
