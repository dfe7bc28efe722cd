"""A project's Lightning callbacks: which of them run, and the calls of their hooks."""

import inspect
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from itertools import takewhile
from typing import Any, NamedTuple

from torch import Tensor, nn

from launcher.base.attributes import walk
from launcher.base.errors import Refusal, Unsupported
from launcher.lightning.internals import lightning_names
from launcher.lightning.usage import usage_of

# What these show, the launcher shows or logs by itself.
_PASSED_OVER = {
    *("ProgressBar", "ModelSummary", "LearningRateMonitor"),
    *("DeviceStatsMonitor", "ThroughputMonitor", "OnExceptionCheckpoint"),
}
_ONLY_FROM_CONFIG = "List Lightning's own {} under `callbacks`, where it becomes {}"
_REFUSED = {
    "Checkpoint": _ONLY_FROM_CONFIG.format("ModelCheckpoint", "the checkpoint.* keys"),
    "WeightAveraging": _ONLY_FROM_CONFIG.format("EMAWeightAveraging", "train.ema"),
    "StochasticWeightAveraging": "Use checkpoint.keep_every, and `export` the checkpoints' mean",
    "GradientAccumulationScheduler": "Use a batch sampler whose batches grow",
    "BatchSizeFinder": "Use train.micro_batch_size=auto",
    "LearningRateFinder": "Sweep the learning rate with -m",
    "BaseFinetuning": "Freeze parameters in on_train_start(), and unfreeze them in a later hook",
    "ModelPruning": "Mask the weights in on_train_batch_end()",
    "BasePredictionWriter": "Use the `predict` command",
    "SpikeDetection": "Write a launcher.Callback that reads the loss",
}
_GRADIENT_ADVICE = "train.log_norms=true logs the gradient's norms"
_NOT_CALLED = {
    **dict.fromkeys(("on_before_backward", "on_after_backward"), _GRADIENT_ADVICE),
    "on_before_optimizer_step": _GRADIENT_ADVICE,
    "on_before_zero_grad": "Use on_train_batch_end()",
    **dict.fromkeys(("on_save_checkpoint", "on_load_checkpoint"), "Use state_dict()"),
    "on_exception": "A run saves by itself when it fails",
}
# The attributes that lead to no weight and to no torchmetrics object.
_OF_TRAINER = {
    *("global_step", "current_epoch", "max_steps", "max_epochs", "estimated_stepping_batches"),
    *("num_training_batches", "is_last_batch", "log_every_n_steps", "should_stop", "state"),
    *("callback_metrics", "logged_metrics", "logger", "loggers", "log_dir", "default_root_dir"),
    *("global_rank", "local_rank", "is_global_zero", "world_size", "sanity_checking"),
}
_OF_MODULE = {"log", "log_dict", "print", "global_step", "current_epoch", "device", "logger"}


def runs_callback(key: str, callback: Any, ignored: Collection[str]) -> bool:
    """False for a callback, or its class, that is passed over. Refuses one that cannot run."""
    kind = callback if isinstance(callback, type) else type(callback)
    bases = lightning_names(kind)
    if "Callback" not in bases:
        raise Refusal(
            f"{key} is neither a launcher.Callback nor one of Lightning's callbacks.\n"
            "Give a subclass of either as its _target_."
        )
    if _PASSED_OVER.intersection(bases):
        return False
    for base in (base for base in bases if base in _REFUSED):
        raise Unsupported(
            f"{key} is a {kind.__name__}, which the launcher cannot honour.\n{_REFUSED[base]}."
        )
    for name, instead in _NOT_CALLED.items():
        if _has_own(callback, name) and name not in ignored:
            raise Unsupported(
                f"{key}: {kind.__name__} defines {name}(), which the launcher would not call.\n"
                f"{instead}. If the training does not need it, add it to recipe.ignore=[{name}]."
            )
    return True


def _has_own(callback: Any, name: str) -> bool:
    method = inspect.unwrap(getattr(callback, name))
    return not getattr(method, "__module__", "").endswith(".callbacks.callback")


class Hook(NamedTuple):
    """One callback's method, with the trainer and the module bound."""

    call: Callable[..., Any]
    needs_model: bool  # whether it may reach the weights or the torchmetrics objects
    used_arguments: frozenset[int]  # the places of those that follow the module


class Callbacks:
    """The callbacks that run, by name, in Lightning's order."""

    def __init__(self, callbacks: Mapping[str, Any], trainer: Any, module: nn.Module) -> None:
        self.by_name, self._trainer, self._module = dict(callbacks), trainer, module
        self._hooks: dict[tuple[str, bool | None], list[Hook]] = {}

    def hooks(self, name: str, monitoring: bool | None = None) -> list[Hook]:
        """With `monitoring`, only `EarlyStopping` or only the others, as an epoch's end has it."""
        if (name, monitoring) not in self._hooks:
            self._hooks[name, monitoring] = [
                self._hook(each, name)
                for each in self.by_name.values()
                if _has_own(each, name)
                and monitoring in (None, "EarlyStopping" in lightning_names(type(each)))
            ]
        return self._hooks[name, monitoring]

    def _hook(self, callback: Any, name: str) -> Hook:
        trainer, module, *others = usage_of(method := getattr(callback, name), 5)
        attributes = (place.value for place in walk("", vars(callback), set()))
        holds_model = any(
            value is self._trainer or isinstance(value, nn.Module) or _learns(value)
            for value in attributes
        )
        return Hook(
            partial(method, self._trainer, self._module),
            holds_model or not (trainer.is_only(_OF_TRAINER) and module.is_only(_OF_MODULE)),
            frozenset(n for n, usage in enumerate(others) if not usage.is_only()),
        )

    def modules(self) -> Iterator[nn.Module]:
        """Those that the callbacks hold, such as torchmetrics objects, alone or in a collection."""
        for value in (value for each in self.by_name.values() for value in vars(each).values()):
            members = value.values() if isinstance(value, dict) else value
            members = members if isinstance(value, dict | list | tuple) else [value]
            yield from takewhile(lambda member: isinstance(member, nn.Module), members)

    def look_again(self) -> None:
        """A callback may since have kept a part of the model in an attribute."""
        self._hooks.clear()

    def call(self, name: str, *arguments: Any) -> None:
        for hook in self.hooks(name):
            hook.call(*arguments)

    def states(self) -> dict[str, Any]:
        return {name: state for name, each in self.by_name.items() if (state := each.state_dict())}

    def load_states(self, states: Mapping[str, Any]) -> None:
        for name in states.keys() & self.by_name.keys():
            self.by_name[name].load_state_dict(states[name])


def _learns(value: Any) -> bool:
    return isinstance(value, Tensor) and value.requires_grad
