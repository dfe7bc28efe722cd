"""Every use of a private name of Lightning or torchmetrics, so that an upgrade breaks one file."""

import importlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from launcher.base.nested import map_tensors


def package_of(kind: type, base: str) -> tuple[str, type] | None:
    """If `kind` subclasses Lightning's class called `base`, return its package and that class.

    The package is `lightning.pytorch` or `pytorch_lightning`.
    """
    for parent in kind.__mro__:
        package, is_core, _ = parent.__module__.partition(".core.")
        if parent.__name__ == base and is_core:
            return package, parent
    return None


def lightning_names(kind: type) -> list[str]:
    """The names of Lightning's own classes among a class and its bases, the nearest first."""
    packages = ("lightning.", "pytorch_lightning.")
    return [each.__name__ for each in kind.__mro__ if each.__module__.startswith(packages)]


def set_rank(package: str, rank: int) -> None:
    """`rank_zero_only` reads the rank as it is imported, which may have been before a fork."""
    importlib.import_module(f"{package}.utilities.rank_zero").rank_zero_only.rank = rank


def read_configuration(package: str, configured: Any) -> tuple[list[Any], list[Any]]:
    """Parse the result of `configure_optimizers` into optimizers and `LRSchedulerConfig`s."""
    reading = importlib.import_module(f"{package}.core.optimizer")
    optimizers, schedulers, monitor = reading._configure_optimizers(configured)
    return optimizers, reading._configure_schedulers_automatic_opt(schedulers, monitor)


def set_device(model: nn.Module, device: torch.device) -> None:
    """Set `self.device`, which Lightning updates only in `Module.to`. Most engines skip that."""
    for module in model.modules():
        if isinstance(vars(module).get("_device"), torch.device):
            vars(module)["_device"] = device


class MetricState(NamedTuple):
    """A copy of the accumulated state of a torchmetrics `Metric`."""

    updates: int
    values: dict[str, Any]  # tensors, and lists of them


def state_of(metric: Any) -> MetricState:
    values = {name: getattr(metric, name) for name in metric._defaults}
    copies = {
        n: v.detach().clone() if isinstance(v, Tensor) else list(v) for n, v in values.items()
    }
    return MetricState(metric._update_count, copies)


def set_state(metric: Any, state: MetricState) -> None:
    metric._update_count, metric._computed = state.updates, None
    for name, value in state.values.items():
        setattr(metric, name, value.clone() if isinstance(value, Tensor) else list(value))


def updates_of(metric: Any) -> int:
    return int(metric._update_count)


def merged_state(metric: Any, states: Sequence[MetricState]) -> MetricState:
    """Merge several ranks' states, with each state variable's `dist_reduce_fx`."""
    if len(states) == 1:
        return states[0]
    values: dict[str, Any] = {}
    for name, reduction in metric._reductions.items():
        parts = [state.values[name] for state in states]
        if isinstance(parts[0], list):
            values[name] = [item for part in parts for item in part]
        elif getattr(reduction, "__name__", "") == "dim_zero_cat":
            values[name] = reduction(parts)
        else:
            values[name] = reduction(torch.stack(parts)) if reduction else torch.stack(parts)
    return MetricState(sum(state.updates for state in states), values)


def defaults_of(metric: Any) -> dict[str, Any]:
    return dict(metric._defaults)


def start_from(metric: Any, defaults: dict[str, Any], device: torch.device) -> None:
    """Reset a metric to its original defaults, which an engine may have cast or left on the CPU."""
    metric._defaults = map_tensors(lambda tensor: tensor.to(device), defaults)
    metric.reset()


def last_value(metric: Any) -> Any:
    """Return the result of the metric's last `forward`, or None if only `update` was called."""
    return metric._forward_cache
