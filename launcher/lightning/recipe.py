"""The recipe behind `recipe=lightning`."""

from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from launcher.base.attributes import is_library
from launcher.base.errors import Refusal, Unsupported
from launcher.base.libraries import installed_version, require
from launcher.base.notices import notice
from launcher.callback import Callback
from launcher.checkpoints.reader import Reader
from launcher.data.sources import Source
from launcher.framework import FrameworkRecipe, Metrics, Runtime
from launcher.lightning.callback import LightningCallback
from launcher.lightning.callbacks import runs_callback
from launcher.lightning.evaluator import LightningEvaluator
from launcher.lightning.held_out import batches_as_dataset
from launcher.lightning.hooks import check_hooks, check_training_step, overrides
from launcher.lightning.importing import ImportedCheckpoint
from launcher.lightning.limits import batch_count
from launcher.lightning.optimization import Optimization
from launcher.lightning.options import TrainerOptions
from launcher.lightning.project import HeldOut, LightningProject
from launcher.lightning.steps import ModuleSteps
from launcher.records.settings import OptimizerSettings
from launcher.running import context
from launcher.targets import Target, locate


class Lightning(FrameworkRecipe):
    """Adapts a LightningModule, and optionally a LightningDataModule, to the `Recipe` interface.

    `module` and `datamodule` are config nodes with a `_target_`, which are instantiated as Hydra
    does. `weight` is the import path of a function that counts a batch's items, like
    `Recipe.weight`.
    """

    def __init__(
        self,
        module: dict[str, Any],
        datamodule: dict[str, Any] | None = None,
        evaluate: Literal["validation", "test"] = "validation",
        ignore: list[str] | None = None,
        weight: str | None = None,
        split_validation: bool = False,
        test: bool = False,
        trainer: dict[str, Any] | None = None,
    ) -> None:
        target = _target("recipe.module", module)
        if target is None:
            raise Refusal(
                "recipe=lightning needs a LightningModule.\nAdd recipe.module._target_=mine.Net, "
                "and its arguments as in +recipe.module.lr=0.01."
            )
        self._targets = target, _target("recipe.datamodule", datamodule or {})
        self._stage = evaluate
        self._ignored, self._tests = ignore or [], test
        node = {"_target_": f"{TrainerOptions.__module__}.TrainerOptions", **(trainer or {})}
        self._options = Target(key="recipe.trainer", node=node).build(TrainerOptions)
        self.max_steps = self._options.max_steps
        self.evaluates_alone = not split_validation
        self._built: LightningProject | None = None
        self._has_built_model = False
        if weight:
            vars(self)["weight"] = locate("recipe.weight", weight)

    def check(self) -> None:
        old_name = "pytorch-lightning"
        is_old = installed_version(old_name) and not installed_version("lightning")
        require("recipe=lightning", old_name if is_old else "lightning", ">=2.4")
        bases = ("LightningModule", "LightningDataModule")
        for target, base in zip(self._targets, bases, strict=True):
            if target:
                target.check()
                if isinstance(kind := target.locate(), type):  # and not a function that makes one
                    check_hooks(target.key, kind, base, self._ignored)
        if isinstance(kind := self._targets[0].locate(), type):
            check_training_step(kind)

    def check_callback(self, target: Target) -> None:
        runs_callback(target.key, target.locate(), self._ignored)

    @property
    def _project(self) -> LightningProject:
        if self._built is None:
            project = self._built = LightningProject(
                *self._targets, self.plan, self._options, self._ignored
            )
            # Here, `RecipeState` finds what the user's own change in themselves, and saves it.
            named = project.callbacks.by_name.items()
            self.callbacks = {n: c for n, c in named if not is_library(type(c).__module__)}
            if project.datamodule and "state_dict" not in self._ignored:
                _check_stateless(project.datamodule)
        return self._built

    def _set_up(self) -> LightningProject:
        self._project.set_up()
        return self._project

    def prepare(self) -> None:
        self._project.call_both("prepare_data")

    def prepare_other_node(self) -> None:
        self._project.prepare_node()

    def train_data(self) -> Any:
        return self._set_up().train_loader

    def eval_data(self) -> Any:
        project = self._set_up()
        kind = "val" if self._stage == "validation" else "test"
        if self.plan.predictions:
            has_own = kind == "val" and project.data_hook("predict_dataloader")
            return self._held_out("predict" if has_own else kind)
        has_step = overrides(type(project.module), f"{self._stage}_step")
        return self._held_out(kind) if has_step else None

    def test_data(self) -> Any:
        if not self._tests:
            return None
        has_step = overrides(type(self._project.module), "test_step")
        if not has_step or (data := self._held_out("test")) is None:
            notice("warning: recipe.test=true needs a test_step() and a test_dataloader().")
            return None
        self._steps.stage = "test"
        return data

    def _held_out(self, kind: str) -> Any:
        """The batches of the loaders of `kind`, which is "val", "test" or "predict"."""
        project, trial, limit = self._project, self.plan.trial, self._options.limit(kind)
        if kind != "val":
            project.set_up_for(kind)
        if limit == 0 or not (loaders := project.held_out_loaders(f"{kind}_dataloader")):
            return None
        key = f"recipe.trainer.limit_{kind}_batches"
        limits = [batch_count(key, limit, loader) for loader in loaders]
        if trial:
            limits = [min(each or trial.eval_batches, trial.eval_batches) for each in limits]
        at_once = 1 if self.evaluates_alone else self.plan.world_size
        return DataLoader(batches_as_dataset(loaders, limits), at_once, collate_fn=list)

    def late_settings(self) -> dict[str, Any]:
        if self.plan.train.eval_every != "epoch" or self._options == TrainerOptions():
            return {}
        interval = self._options.evaluation_interval(self._project.trainer.num_training_batches)
        return {"train.eval_every": interval or "epoch"}

    def model(self) -> nn.Module:
        if self._has_built_model:
            self._built = None
        self._has_built_model, project = True, self._set_up()
        module: nn.Module = project.module
        self._optimization = optimization = Optimization(module, project.package, self.plan)
        project.trainer.optimizers = [optimization.optimizer]
        project.trainer.lr_scheduler_configs = optimization.schedulers
        vars(module)["optimizers"] = optimization.module_optimizer
        stage = "predict" if self.plan.predictions else self._stage
        self._steps = ModuleSteps(project, stage, vars(self).get("weight"))
        self._steps.shows_averages = self.plan.train.ema_only
        names = {parameter: name for name, parameter in module.named_parameters()}
        groups = optimization.optimizer.param_groups
        self._optimized = [[names.get(each, "") for each in group["params"]] for group in groups]
        torch.set_anomaly_enabled(self._options.detect_anomaly or torch.is_anomaly_enabled())
        new_data_after = self.plan.checkpoint.load if self.plan.checkpoint.new_data else None
        self._callback = LightningCallback(project, optimization, self._steps, new_data_after)
        return module

    def parameter_groups(self, model: nn.Module) -> Iterable[dict[str, Any]]:
        return self._optimization.groups()

    def own_optimizer(self) -> OptimizerSettings:
        return self._optimization.clone_settings()

    def loss(self, model: nn.Module, batch: Any) -> dict[str, Tensor]:
        means = self._steps.train(batch, self._callback.batch_index)
        self._callback.copy_settings()  # a manual warm-up sets the rate in `training_step`
        return means

    def predict(self, model: nn.Module, batch: list[HeldOut]) -> list[dict[str, Any]]:
        """An item for each of the loaders' batches. Only `predict_step`'s results are wanted."""
        results = []
        for held_out in batch:
            output, samples = self._steps.evaluate(held_out)
            value = output if self._steps.stage == "predict" else None
            results.append({"loader": held_out[0], "samples": samples, "value": value})
        return results

    def open_checkpoint(self, path: Path, source: Source) -> Reader:
        parts = self._project, self._optimization, self._optimized
        return ImportedCheckpoint(path, self.plan, *parts).reader(source)

    def attach(self, runtime: Runtime) -> Callback:
        self._callback.attach(runtime)
        return self._callback

    def evaluator_class(self) -> Any:
        return LightningEvaluator

    def forget_passes(self) -> None:
        self._steps.forget_step()

    def to_save(self, value: Any) -> Any:
        return self._steps.module_state.without_local_items(value)

    def evaluating_alone(self) -> AbstractContextManager[None]:
        return self._callback.evaluating_alone()

    def before_evaluation(self) -> None:
        trainer = self._project.trainer
        if trainer.global_step != self.step:  # the `evaluate` command has taken no steps
            trainer.global_step, trainer.current_epoch = self.step, context.epoch
        self._steps.begin_evaluation()

    def after_evaluation(self) -> Metrics:
        return self._steps.end_evaluation()


def _target(key: str, node: Mapping[str, Any]) -> Target | None:
    if node.get("_target_") is None:
        if len(node) > 1:
            raise Refusal(f"{key} has arguments, and no class.\nAdd {key}._target_=my_file.Mine.")
        return None
    return Target(key=key, node={"_convert_": "none", **node})


def _check_stateless(datamodule: Any) -> None:
    if datamodule.state_dict():
        raise Unsupported(
            f"{type(datamodule).__name__}.state_dict() has state, which no checkpoint would hold.\n"
            "The launcher keeps the place in the data itself. If that is all, add "
            "recipe.ignore=[state_dict]."
        )
