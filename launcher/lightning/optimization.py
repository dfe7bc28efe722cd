"""Run the optimizer and the schedulers that `configure_optimizers` returns.

An engine needs an optimizer over its own tensors, such as shards or fp32 master weights, so a clone
of the module's optimizer does the training. The module's own never steps. Its schedulers and hooks
change its hyperparameters, which are then copied to the clone.
"""

import json
import warnings
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

from omegaconf import ListConfig
from torch import Tensor
from torch.optim import Optimizer

from launcher.base.errors import Failure, Refusal, Unsupported, some, suggest
from launcher.base.nested import flat_tensors
from launcher.base.notices import notice
from launcher.distributed.world import World
from launcher.framework import ModuleOptimizer, ModuleSchedule
from launcher.lightning.hooks import several_optimizers
from launcher.lightning.internals import read_configuration
from launcher.optim.schedule_free import is_averaging
from launcher.records.plan import Plan
from launcher.records.settings import OptimizerSettings
from launcher.targets import parameters

# In a parameter group of the clone: the index of the module's matching group, as a string.
_GROUP_INDEX_KEY = "group_of_module"
_SCHEDULER_KEYS = ("initial_lr", "max_lr", "min_lr", "base_momentum", "max_momentum", "swa_lr")
_NOT_COPIED = ("params", "param_names", "lr_scale", "optimizer", *_SCHEDULER_KEYS)
OFTEN_SCHEDULED = ("lr", "betas", "momentum", "weight_decay")


@dataclass(frozen=True, kw_only=True)
class _CloneSettings(OptimizerSettings):
    """Optimizer settings that build a clone of the module's optimizer over other tensors."""

    original: Any

    def locate(self) -> Any:
        return type(self.original)

    def bind(self, given: Collection[str] = ()) -> "partial[Any]":
        return partial(self._build)

    def _build(self, **given: Any) -> Optimizer:
        original, (known, takes_others) = self.original, parameters(self.locate())
        # A constructor keeps most arguments as the groups' defaults, and some as attributes.
        own = {k: v for k, v in vars(original).items() if k in known and k != "defaults"}
        defaults = {k: v for k, v in original.defaults.items() if k in known or takes_others}
        clone: Optimizer = type(original)(**{**own, **defaults, **given})
        for name, value in vars(original).items():
            if isinstance(value, int | float | str) and not name.startswith("_"):
                setattr(clone, name, value)
        return clone


class Optimization:
    """Holds a module's optimizer and schedulers, and keeps the training optimizer in step.

    `Lightning.model` creates it before the model is sharded, once `module.trainer` knows the run's
    length. `LightningCallback` then steps the schedulers with `advance`, and passes the new
    hyperparameters to the clone with `copy_to`.
    """

    def __init__(self, module: Any, package: str, plan: Plan) -> None:
        settings = plan.settings
        self._module, self._settings, kind = module, settings, type(module)
        try:
            optimizers, self.schedulers = read_configuration(package, module.configure_optimizers())
        except Exception as error:
            if type(error).__name__ != "MisconfigurationException":
                raise
            raise Refusal(f"{kind.__name__}.configure_optimizers(): {error}") from None
        if len(optimizers) != 1:
            raise several_optimizers(kind, len(optimizers))
        self.optimizer = optimizers[0]
        for group in (self.optimizer.defaults, *self.optimizer.param_groups):
            group.update({k: tuple(v) for k, v in group.items() if isinstance(v, ListConfig)})
        self._uses_module_optimizer = settings.optimizer.locate() is ModuleOptimizer
        self._uses_module_schedule = settings.scheduler.locate() is ModuleSchedule
        if plan.trial:  # `verify` checks that evaluating has no effect, which these would fail
            self.schedulers = [each for each in self.schedulers if not each.reduce_on_plateau]
        self._check()
        self._initial_groups = [dict(group) for group in self.optimizer.param_groups]
        self._frozen = [name for name, p in module.named_parameters() if not p.requires_grad]
        self._sizes = [len(group["params"]) for group in self.optimizer.param_groups]
        self._scheduled_rates = self.rates
        self.is_edited = False  # whether anything but a scheduler has changed the `rates`
        if not is_averaging(self.optimizer):  # a schedule-free one reads it in `train` and `eval`
            self.optimizer.state = _ForbiddenState()

    def _check(self) -> None:
        if self.schedulers and not self._uses_module_schedule:
            notice("the scheduler of configure_optimizers() is left out. scheduler=module uses it.")
            self.schedulers = []
        if self.schedulers and not self._uses_module_optimizer:
            raise Refusal(
                "the scheduler of configure_optimizers() is for the module's own optimizer.\n"
                "Use optimizer=module, or add scheduler=cosine or another."
            )
        for config in self.schedulers:
            is_regular = config.interval == self._settings.train.eval_every == "epoch"
            if config.reduce_on_plateau and not is_regular:
                raise Unsupported(
                    f"{type(config.scheduler).__name__} can follow a metric only once per epoch.\n"
                    'Give it the interval "epoch" and train.eval_every=epoch, or use '
                    "scheduler=plateau."
                )

    def module_optimizer(self, use_pl_optimizer: bool = True) -> Optimizer:
        """Replaces `LightningModule.optimizers`."""
        optimizer: Optimizer = self.optimizer
        vars(optimizer).setdefault("optimizer", optimizer)  # as Lightning's wrapper has
        return optimizer

    def __deepcopy__(self, memo: Any) -> "Optimization":
        return self  # a copy of the module must not copy all that its methods refer to

    def clone_settings(self) -> OptimizerSettings:
        """Return the settings that build the clone. Refuse an optimizer that cannot be cloned."""
        original, kind = self.optimizer, type(self.optimizer)
        held = [v for k, v in vars(original).items() if k not in ("param_groups", "state")]
        if any(isinstance(value, Optimizer) and value is not original for value in held) or any(
            tensor.requires_grad for tensor in flat_tensors(held)
        ):
            raise Unsupported(
                f"{kind.__name__} keeps parameters outside its groups, so it cannot be built again "
                "over an engine's tensors.\nName it with optimizer=custom optimizer._target_=..."
            )
        node = {
            "_target_": f"{kind.__module__}.{kind.__qualname__}",
            "elementwise": self._settings.optimizer.elementwise,
            "fused": bool(original.defaults.get("fused")),  # a fused kernel rounds differently
        }
        return _CloneSettings(key="optimizer", node=node, original=original)

    def groups(self) -> list[dict[str, Any]]:
        """Return the module's parameter groups, at their rates from before any scheduler."""
        groups, defaults = [], self.optimizer.defaults
        for number, group in enumerate(self.optimizer.param_groups):
            values = {**group, "lr": group.get("initial_lr", group["lr"])}
            own = {
                k: v for k, v in values.items() if k not in _NOT_COPIED and v is not defaults.get(k)
            }
            own = {**own, _GROUP_INDEX_KEY: str(number)} if self._uses_module_optimizer else {}
            groups.append({"params": group["params"], **own})
        return groups

    @property
    def rates(self) -> list[dict[str, Any]]:
        """Each group's learning rate, momentum and weight decay, after a round trip via JSON."""
        groups = self.optimizer.param_groups
        rates = [{key: group[key] for key in OFTEN_SCHEDULED if key in group} for group in groups]
        plain: list[dict[str, Any]] = json.loads(json.dumps(rates, default=float))
        return plain

    def set_rates(self, rates: Sequence[Mapping[str, Any]]) -> None:
        for group, own in zip(self.optimizer.param_groups, rates, strict=True):
            group.update({k: tuple(v) if isinstance(v, list) else v for k, v in own.items()})

    def take_over(self, imported: Mapping[str, Any]) -> None:
        """Go on with the rates of Lightning's checkpoint, and with the state of its plateaus.

        Other schedulers have been replayed up to its step, for the length that the run has now.
        """
        self.set_rates(imported["rates"])
        self._scheduled_rates = self.rates
        for config, state in zip(self.schedulers, imported["plateaus"], strict=False):
            if config.reduce_on_plateau:
                vars(config.scheduler).update(state)

    def follow_rank_zero(self, world: World) -> None:
        """Broadcast rates and scheduler state after hooks that ran only on rank 0."""
        schedulers = [vars(config.scheduler) for config in self.schedulers]
        numbers = [{k: v for k, v in own.items() if type(v) in (int, float)} for own in schedulers]
        rates, numbers = world.broadcast((self.rates, numbers))
        if rates != self.rates:
            self.set_rates(rates)
        for own, from_rank_zero in zip(schedulers, numbers, strict=True):
            own.update(from_rank_zero)

    def check_same_parameters(self) -> None:
        """Raise if a hook added or unfroze parameters. Call it while the weights are unsharded."""
        fix = (
            "Give the optimizer every parameter that will ever train, unfrozen, and freeze some "
            "for a time in on_train_start()."
        )
        if [len(group["params"]) for group in self.optimizer.param_groups] != self._sizes:
            raise Failure(f"a hook adds parameters to the optimizer, which is too late.\n{fix}")
        if unfrozen := [n for n in self._frozen if self._module.get_parameter(n).requires_grad]:
            raise Failure(
                f"a hook unfreezes {some(unfrozen)}, frozen as the optimizer was made.\n{fix}"
            )

    def copy_to(self, optimizers: Sequence[Optimizer]) -> None:
        """Copy the current hyperparameters of the module's optimizer to those that train."""
        self.is_edited |= self.rates != self._scheduled_rates
        for group in (g for each in optimizers for g in each.param_groups if _GROUP_INDEX_KEY in g):
            number = int(group[_GROUP_INDEX_KEY])
            own, built = self.optimizer.param_groups[number], self._initial_groups[number]
            if not self._uses_module_schedule:
                own["lr"] = group["lr"]  # for a module that logs it
                self._scheduled_rates = self.rates
                continue
            for key, value in own.items():
                is_live = key in OFTEN_SCHEDULED or value is not built.get(key)
                if is_live and key not in _NOT_COPIED:
                    group[key] = value.item() if isinstance(value, Tensor) else value

    @property
    def monitors(self) -> list[str]:
        return [config.monitor for config in self.schedulers if config.reduce_on_plateau]

    def watched(self, logged: Mapping[str, Any], is_strict: bool) -> dict[str, float | None]:
        """Return the logged metrics that a `ReduceLROnPlateau` scheduler monitors."""
        for config in self.schedulers:
            must_exist = config.reduce_on_plateau and config.strict and is_strict
            if must_exist and config.monitor not in logged:
                raise Failure(
                    f"{type(config.scheduler).__name__} follows {config.monitor}, which the "
                    f"module has not logged.\n{suggest(config.monitor, logged)}"
                )
        return {name: logged[name] for name in self.monitors if name in logged}

    def advance(
        self, interval: str, count: int, watched: Mapping[str, float | None] | None = None
    ) -> None:
        """Step the schedulers that are due after `count` steps of an epoch, or `count` epochs.

        With `watched` it steps only the schedulers that monitor a metric, and without it only the
        others.
        """
        self.is_edited |= self.rates != self._scheduled_rates
        for config in self.schedulers:
            is_due = config.interval == interval and count % config.frequency == 0
            if watched is None and is_due and not config.reduce_on_plateau:
                value = None
            elif watched and is_due and config.reduce_on_plateau and config.monitor in watched:
                value = watched[config.monitor]
                value = float("nan") if value is None else value  # JSON stores NaN as null
            else:
                continue
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step|Seems like")
                self._module.lr_scheduler_step(config.scheduler, value)
        self._scheduled_rates = self.rates


class _ForbiddenState:
    """Replaces the `state` of the module's optimizer, which never steps. Any access raises."""

    def _refuse(self, *_: Any) -> NoReturn:
        raise Failure(
            "the module uses its optimizer's state, which an engine divides between the ranks.\n"
            "Only the settings in its param_groups can be read and changed."
        )

    __getattr__ = __getitem__ = __setitem__ = __contains__ = __iter__ = __len__ = _refuse
