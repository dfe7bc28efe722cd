"""Find state that a recipe keeps outside its model's parameters and buffers."""

import itertools
import random
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

from launcher.distributed.torch_internals import is_dtensor
from launcher.recipe import Recipe

_DEPTH, _WIDTH, _ELEMENTS = 6, 64, 4096  # how much of anything is looked at
_BOOKKEEPING = {*vars(nn.Module()), "forward"}
_DEEPSPEEDS = ("ds_", "applied_pre_backward")  # counters that it keeps on each module
_NOT_THE_USERS = (
    *("deepspeed", "colossalai", "logging", "threading", "torch.distributed"),
    *("launcher.lightning", "launcher.runs"),
)
LOOKED_AFTER = "launcher_looks_after"
"""An attribute of a module whose state the launcher keeps right between the ranks."""


class StrayState:
    """Watches the plain attributes of a recipe and of its model's modules."""

    def __init__(self, recipe: Recipe, model: nn.Module) -> None:
        self._recipe = recipe
        self._model = model

    def fingerprints(self) -> dict[str, list[Any]]:
        """For each attribute, something that compares unequal once its contents have changed."""
        return {name: list(map(_fingerprint, leaves)) for name, leaves in self._attributes()}

    def changed_since(self, fingerprints: Mapping[str, list[Any]]) -> list[str]:
        now = self.fingerprints()
        return [name for name in now if name in fingerprints and now[name] != fingerprints[name]]

    def tensors(self) -> list[Tensor]:
        return [x for _, leaves in self._attributes() for x in leaves if isinstance(x, Tensor)]

    def holders_of(self, tensors: list[Tensor]) -> list[str]:
        """The attributes that hold any of these tensors."""
        wanted = set(map(id, tensors))
        return [name for name, leaves in self._attributes() if wanted & set(map(id, leaves))]

    def _attributes(self) -> Iterator[tuple[str, list[Any]]]:
        model = self._model
        seen = {id(item) for item in (*model.modules(), *model.parameters(), *model.buffers())}
        seen.add(id(self._recipe))
        owners: list[tuple[str, object, set[str]]] = [("self", self._recipe, {"step"})]
        owners += [(f"model.{n}".rstrip("."), m, _BOOKKEEPING) for n, m in model.named_modules()]
        for prefix, owner, ignored in (
            each for each in owners if LOOKED_AFTER not in vars(each[1])
        ):
            for name, value in list(vars(owner).items()):
                if name not in ignored and not name.startswith(_DEEPSPEEDS):
                    yield f"{prefix}.{name}", list(_leaves(value, seen, _DEPTH))


def holds_any(recipe: Recipe, modules: list[nn.Module]) -> bool:
    """Whether any of these modules can be reached from the recipe's attributes."""
    seen: set[int] = set()
    for value in list(vars(recipe).values()):
        deque(_leaves(value, seen, _DEPTH), maxlen=0)
    return not seen.isdisjoint(map(id, modules))


def _leaves(value: Any, seen: set[int], depth: int) -> Iterator[Any]:
    if value is None or isinstance(value, int | float | str | np.number):
        yield value
        return
    is_foreign = isinstance(value, Dataset | type) or type(value).__module__.startswith(
        _NOT_THE_USERS
    )
    if id(value) in seen or is_foreign or not depth:
        return
    seen.add(id(value))
    if isinstance(
        value, Tensor | np.ndarray | torch.Generator | random.Random | np.random.Generator
    ):
        yield value
        return
    members: Any = ()
    if isinstance(value, nn.Module):
        plain = [item for name, item in vars(value).items() if name not in _BOOKKEEPING]
        yield from value.parameters()
        members = [*value.buffers(), *plain, *value.children()]
    elif isinstance(value, dict | list | tuple | set | deque):
        yield len(value)
        members = value.values() if isinstance(value, dict) else value
    elif not callable(value):
        members = getattr(value, "__dict__", {}).values()
    for member in list(itertools.islice(members, _WIDTH)):
        yield from _leaves(member, seen, depth - 1)


def _fingerprint(leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        # A tensor with a history is a result of this pass, and no state.
        is_readable = leaf.layout == torch.strided and not (leaf.is_meta or is_dtensor(leaf))
        if leaf.grad_fn or not is_readable or not leaf.untyped_storage().size():
            return None
        start = leaf.detach()[:_ELEMENTS] if leaf.ndim else leaf.detach()
        return leaf.shape, repr(start.flatten()[:_ELEMENTS].sum().item())
    if isinstance(leaf, np.ndarray):
        return leaf.shape, leaf.flat[:_ELEMENTS].tobytes()
    if isinstance(leaf, torch.Generator):
        return leaf.get_state().tolist()
    if isinstance(leaf, np.random.Generator):
        return repr(leaf.bit_generator.state)
    if isinstance(leaf, random.Random):
        return None if isinstance(leaf, random.SystemRandom) else leaf.getstate()
    return leaf if isinstance(leaf, str) else repr(leaf)
