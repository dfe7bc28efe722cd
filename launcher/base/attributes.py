"""Walk the attributes of users' objects, where a recipe keeps what the launcher does not hold."""

import itertools
import random
import sys
import sysconfig
from collections import deque
from collections.abc import Callable, Collection, Iterator
from functools import cache
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.utils.data import Dataset

GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)
CONTAINERS = (dict, list, tuple, set, deque)

MODULE_BOOKKEEPING = frozenset({*vars(nn.Module()), "forward"} - {"training"})
"""The attributes that torch itself keeps on every module, and the one that the launcher wraps."""

_DEPTH, _WIDTH = 6, 64  # how far into objects and containers the walk goes
_CODE = (type, ModuleType, FunctionType, BuiltinFunctionType, MethodType)
_MACHINERY = (
    *("deepspeed", "colossalai", "logging", "threading", "torch.distributed", "datasets."),
    *("launcher.lightning", "launcher.marks", "launcher.records", "launcher.running"),
)
_LIBRARY_FOLDERS = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})


class Attribute(NamedTuple):
    """A place that holds a value: an entry of an object's `__dict__`, or of a container."""

    owner: str  # the path of the object or the container, such as `self.schedule`
    path: str
    holder: Any
    key: Any
    is_in_library: bool  # whether it is inside another library's object, and so not ours to set

    @property
    def value(self) -> Any:
        return self.holder[self.key]


def walk(
    name: str,
    namespace: dict[str, Any],
    seen: set[int],
    *,
    stops_at: Callable[[Any], bool] = lambda _: False,
    skip: Collection[str] = (),
) -> Iterator[Attribute]:
    """Each attribute in a namespace, and in turn those of its value unless it `stops_at` that.

    Objects whose ids are in `seen` are not entered, and those that are entered are added.
    """

    def visit(place: Attribute, depth: int) -> Iterator[Attribute]:
        yield place
        if id(value := place.value) in seen or not depth or stops_at(value) or _is_closed(value):
            return
        seen.add(id(value))
        is_in_library = place.is_in_library or _is_of_library(value)
        for suffix, holder, key in _members(value):
            inner = Attribute(place.path, place.path + suffix, holder, key, is_in_library)
            yield from visit(inner, depth - 1)

    for key in [key for key in namespace if key not in skip]:
        yield from visit(Attribute(name, f"{name}.{key}", namespace, key, False), _DEPTH)


def _is_closed(value: Any) -> bool:
    is_leaf = isinstance(value, (*_CODE, *GENERATORS, torch.Tensor))
    return is_leaf or str(type(value).__module__).startswith(_MACHINERY)


def _members(value: Any) -> list[tuple[str, Any, Any]]:
    if isinstance(value, dict):
        return [(f"[{key!r}]", value, key) for key in itertools.islice(value, _WIDTH)]
    if isinstance(value, list | tuple | deque):
        return [(f"[{n}]", value, n) for n in range(min(len(value), _WIDTH))]
    own = getattr(value, "__dict__", {})
    if not isinstance(value, nn.Module):
        return [(f".{key}", own, key) for key in list(own)]
    tables = [own[name] for name in ("_parameters", "_buffers", "_modules")]
    plain = [(f".{key}", own, key) for key in own if key not in MODULE_BOOKKEEPING]
    return [*plain, *((f".{key}", table, key) for table in tables for key in table)]


def _is_of_library(value: Any) -> bool:
    is_transparent = isinstance(value, (*CONTAINERS, nn.Module, Dataset, SimpleNamespace))
    return not is_transparent and is_library(type(value).__module__)


@cache
def is_library(module: str) -> bool:
    """Whether a module belongs to Python, to an installed package or to the launcher."""
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    return file.startswith(_LIBRARY_FOLDERS) or module.partition(".")[0] in ("launcher", "builtins")
