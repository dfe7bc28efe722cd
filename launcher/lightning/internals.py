"""Every use of the private names of Lightning and of torchmetrics."""

import importlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from launcher.base.nested import map_tensors


def package_of(kind: type, base: str) -> tuple[str, type] | None:
    """`lightning.pytorch` or `pytorch_lightning`, and its class `base`, if `kind` is one."""
    for parent in kind.__mro__:
        package, is_core, _ = parent.__module__.partition(".core.")
        if parent.__name__ == base and is_core:
            return package, parent
    return None


def read_configuration(package: str, configured: Any) -> tuple[list[Any], list[Any]]:
    """The optimizers, and an `LRSchedulerConfig` for each scheduler, as Lightning reads them."""
    reading = importlib.import_module(f"{package}.core.optimizer")
    optimizers, schedulers, monitor = reading._configure_optimizers(configured)
    return optimizers, reading._configure_schedulers_automatic_opt(schedulers, monitor)


def tell_device(model: nn.Module, device: torch.device) -> None:
    """`self.device` follows `Module.to`, which most engines do not call."""
    for module in model.modules():
        if isinstance(vars(module).get("_device"), torch.device):
            vars(module)["_device"] = device


class MetricState(NamedTuple):
    """All that a torchmetrics `Metric` has gathered."""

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
    """One state from those of several ranks, by the reductions that the metric has declared."""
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
    """An engine may have cast a metric's sums to half precision, or left them on the host."""
    metric._defaults = map_tensors(lambda tensor: tensor.to(device), defaults)
    metric.reset()


def last_value(metric: Any) -> Any:
    """What the metric's last call gave, or None if it has only been updated."""
    return metric._forward_cache
