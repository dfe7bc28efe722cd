"""Read and write any optimizer's state by parameter, so that checkpoints can reshard it."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from launcher.distributed.torch_internals.optimizers import has_own_state_dict


@dataclass
class StateView:
    """An optimizer's `state_dict`, keyed by parameter tensors in place of their indices."""

    state: dict[Tensor, dict[str, Any]]
    groups: list[dict[str, Any]]
    other: dict[Any, Any] = field(default_factory=dict)  # entries of no parameter or group


def view_of(optimizer: Optimizer) -> StateView:
    """Return a live view. If the optimizer overrides `state_dict`, changes need a `load`."""
    if not has_own_state_dict(optimizer):
        # Engines change the groups between steps, on which torch's own `state_dict` would fail.
        extra = {
            key: value for key, value in optimizer.state.items() if not isinstance(key, Tensor)
        }
        return StateView(optimizer.state, optimizer.param_groups, {"state": extra} if extra else {})
    other = dict(optimizer.state_dict())
    tensors = _numbered(optimizer, other)
    if tensors is None:
        return StateView(defaultdict(dict), optimizer.param_groups, other)
    groups, state = other.pop("param_groups"), other.pop("state")
    if extra := {key: value for key, value in state.items() if key not in tensors}:
        other["state"] = extra
    return StateView(
        defaultdict(dict, {tensors[n]: state[n] for n in state if n in tensors}), groups, other
    )


def load(optimizer: Optimizer, view: StateView) -> None:
    if not has_own_state_dict(optimizer):
        optimizer.state.update(view.other.get("state", {}))
        return
    tensors = _numbered(optimizer, optimizer.state_dict())
    whole = dict(view.other)
    if tensors is not None:
        state = {number: view.state[t] for number, t in tensors.items() if t in view.state}
        whole |= {"state": {**whole.get("state", {}), **state}, "param_groups": view.groups}
    rates = [group["lr"] for group in optimizer.param_groups]
    optimizer.load_state_dict(whole)
    for group, rate in zip(optimizer.param_groups, rates, strict=True):
        group["lr"] = rate  # the schedule starts from the configured rate


def _numbered(optimizer: Optimizer, state_dict: dict[Any, Any]) -> dict[int, Tensor] | None:
    """Map the state dict's indices to tensors. Return None if it does not have torch's form."""
    if not (isinstance(state_dict.get("state"), dict) and "param_groups" in state_dict):
        return None
    numbers = [number for group in state_dict["param_groups"] for number in group["params"]]
    tensors = [tensor for group in optimizer.param_groups for tensor in group["params"]]
    return dict(zip(numbers, tensors, strict=True)) if len(numbers) == len(tensors) else None
