"""Under LoRA, train the rows that added tokens have in the frozen embedding and in the head."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

CHANGE = "change_of_last_rows"


def train_last_rows(tables: Iterable[Any], count: int) -> None:
    """Give each table a small parameter that is added to its last rows. Tied tables share one."""
    changes: dict[int, nn.Parameter] = {}
    for table in tables:
        zeros = torch.zeros(count, table.weight.shape[1], device="cpu")
        table.register_parameter(CHANGE, changes.setdefault(id(table.weight), nn.Parameter(zeros)))
        table.forward = partial(_forward, table, table.forward)


def _forward(table: Any, forward: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    # An instance attribute hides the parameter without touching `_parameters`, which engines own.
    vars(table)["weight"] = weight_of(table)
    try:
        return forward(*args, **kwargs)
    finally:
        del vars(table)["weight"]


def weight_of(table: Any) -> Tensor:
    """The weight that a table computes with. It must be read inside the table's call."""
    change = getattr(table, CHANGE, None)
    return table.weight[:] if change is None else _changed(table.weight, change)


def _changed(weight: Tensor, change: Tensor) -> Tensor:
    return weight + functional.pad(change, (0, 0, len(weight) - len(change), 0)).to(weight.dtype)


def with_trained_rows(weights: Mapping[str, Tensor], name: str) -> Tensor:
    """One of a run's weights, with what its last rows have learnt."""
    module, _, kind = name.rpartition(".")
    has_change = kind == "weight" and f"{module}.{CHANGE}" in weights
    return _changed(weights[name], weights[f"{module}.{CHANGE}"]) if has_change else weights[name]
