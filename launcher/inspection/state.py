"""State that a recipe keeps in plain attributes: its own, its modules' and its data's.

What training has changed goes into each checkpoint. All else is built again by the recipe, so an
argument that a resume overrides takes effect.
"""

import copy
import itertools
import sys
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping
from inspect import ismodule
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from launcher.base.attributes import CONTAINERS, MODULE_BOOKKEEPING, Attribute, is_library, walk
from launcher.distributed.torch_internals import (
    buffer_slots,
    is_freed,
    is_persistent,
    is_wrapper,
    storage_id,
    version,
    without_torch_function,
)
from launcher.recipe import Recipe

LOOKED_AFTER = "launcher_looks_after"
"""An attribute of a module whose state the launcher keeps right in some other way."""

_DEEPSPEEDS = ("ds_", "applied_pre_backward")  # counters that it keeps on each module
_SCALARS = frozenset({bool, int, float, str, type(None)})
_MOST_VALUES = 20_000  # in one attribute that is saved
_MOST_BYTES = 1 << 30  # of one attribute's tensors
_COPIED_BYTES = 1 << 20  # of a tensor that a snapshot copies. It only refers to a larger one.
_MEMBERS, _ELEMENTS = 64, 4096  # of a container and of a tensor, that a fingerprint looks at
DATA = "train.data"  # the path of the training data
_ABSENT = object()

Fingerprints = dict[str, Any]


class Change(NamedTuple):
    """An attribute's new value, and how to give it to the same attribute in another process."""

    value: Any
    is_in_place: bool  # whether it is still the first object, to which others may refer


class RecipeState:
    """It is made once the engine has the model, and before anything is restored."""

    def __init__(self, recipe: Recipe, model: nn.Module) -> None:
        self._recipe, self._model = recipe, model
        self._data: dict[str, Any] = {}
        self._memory: set[int] = set()  # of the model's own tensors, whose views are no state
        self._passed_over: set[str] = set()
        self._varying: dict[str, Attribute] = {}  # what has been seen to change
        self._first: dict[str, Any] = {}
        self._initial: Fingerprints = {}
        self._unread: Fingerprints | None = None  # until the first step

    def start(self, data: Any) -> None:
        """Take the recipe and its training data as they are now for their initial state."""
        self._data = {"data": data}
        self._first = {place.path: place.value for place in self._attributes()}
        self._initial = self._unread = self.fingerprints()

    def fingerprints(self) -> Fingerprints:
        """For each attribute, something that compares unequal once its value has changed."""
        with without_torch_function():
            return {place.path: self._fingerprint(place.value) for place in self._attributes()}

    def changed_since(self, earlier: Fingerprints) -> dict[str, Attribute]:
        """By path. What is inside an object that has itself been replaced is left out."""
        changed: dict[str, Attribute] = {}
        replaced: set[str] = set()
        with without_torch_function():
            for place in self._attributes():
                now = self._fingerprint(place.value)
                if place.owner in replaced:
                    replaced.add(place.path)
                elif now is not None and now != earlier.get(place.path):
                    replaced.add(place.path)
                    changed[place.path] = place
        return {path: place for path, place in changed.items() if path not in self._passed_over}

    def ignore_changes_from_reading(self) -> None:
        """What the data changes in itself before the first step, it changes again on a resume."""
        if self._unread is not None:
            changed, self._unread = self.changed_since(self._unread), None
            self._passed_over.update(path for path in changed if path.startswith(DATA))

    def ignore_set_up_flags(self, changed: Collection[Attribute]) -> None:
        """A flag that a first pass sets, and nothing beside it, stands for work such as adding a
        hook. A resumed run must do that again.
        """
        learning = {place.owner for place in changed if not isinstance(place.value, bool)}
        flags = (place for place in changed if place.owner not in learning)
        self._passed_over.update(place.path for place in flags if place.key != "training")

    def changes_to_data(self) -> list[str]:
        return [path for path in self.changed_since(self._initial) if path.startswith(DATA)]

    def changes(self, since: Fingerprints | None = None) -> tuple[dict[str, Change], list[str]]:
        """What has changed, by default since the start: what can be saved, and what cannot."""
        changed = self.changed_since(self._initial if since is None else since)
        lost = {
            path: place
            for path, place in changed.items()
            if place.is_in_library or isinstance(place.holder, tuple) or not self._can_save(place)
        }
        # A flag, or the size of a module's cache, may say that what is lost has been set up.
        partial = {place.owner for place in lost.values()} if since is None else set()
        for path, place in changed.items():
            marks = (bool, int) if path.startswith("model") else (bool,)
            if place.owner in partial and type(place.value) in marks and place.key != "training":
                lost[path] = place
        kept = {path: place for path, place in changed.items() if path not in lost}
        self._varying |= kept
        first = self._first
        saved = {p: Change(at.value, at.value is first.get(p)) for p, at in kept.items()}
        return saved, list(lost)

    def apply(self, changes: Mapping[str, Change]) -> None:
        """Give the attributes these values. One whose owner is gone is left out."""
        places = {place.path: place for place in self._attributes()}
        owners = {place.owner: place for place in places.values() if place.path[-1] != "]"}
        namespaces = {name: own for name, own, _ in self._roots()}
        for path, (value, is_in_place) in changes.items():
            owner, _, key = path.rpartition(".")
            holder = namespaces.get(owner, owners[owner].holder if owner in owners else None)
            if holder is None and owner in places:
                holder = getattr(places[owner].value, "__dict__", None)
            if place := places.get(path):
                if not (is_in_place and _overwrite(place.value, value)):
                    place.holder[place.key] = value
            elif holder is not None:
                holder[key] = value
                place = Attribute(owner, path, holder, key, False)
            if place:
                self._varying[path] = place
        if self._unread is not None:
            self._unread = self.fingerprints()

    def snapshot(self, *, everything: bool = False) -> Callable[[], None]:
        """The result puts the attributes back: by default, those that have been seen to change."""
        if not (everything or self._varying):
            return _nothing
        before = self.fingerprints() if everything else None
        places = self._attributes() if everything else self._varying.values()
        kept = {
            place.path: (place, value, _copied(value) if self._is_plain(value) else value)
            for place in places
            if (value := _value_at(place)) is not _ABSENT
        }

        def undo() -> None:
            changed = kept if before is None else self.changed_since(before)
            for path in changed:
                if path in kept:
                    place, value, contents = kept[path]
                    _overwrite(value, contents)
                    if not isinstance(place.holder, tuple):
                        place.holder[place.key] = value
                elif isinstance(new := changed[path], Attribute) and self._is_plain(new.value):
                    del new.holder[new.key]

        return undo

    def _roots(self) -> Iterator[tuple[str, dict[str, Any], frozenset[str]]]:
        """Namespaces, each with its name and the keys in it that are no state."""
        yield "train", self._data, frozenset()
        yield "self", vars(self._recipe), frozenset({"step"})
        for name, module in self._model.named_modules():
            if LOOKED_AFTER not in (own := vars(module)):
                engines = (
                    key for key in own.keys() - MODULE_BOOKKEEPING if key.startswith(_DEEPSPEEDS)
                )
                yield f"model.{name}".rstrip("."), own, MODULE_BOOKKEEPING.union(engines)
        home = type(self._recipe).__module__
        if not is_library(home) and home in sys.modules and home != "__main__":
            own = vars(sys.modules[home])
            imported = (key for key in own if callable(own[key]) or ismodule(own[key]))
            yield home, own, frozenset({*imported, *(key for key in own if key.startswith("__"))})

    def _attributes(self) -> Iterator[Attribute]:
        model = self._model
        with without_torch_function():
            held = [*model.parameters(), *model.buffers()]
            self._memory = set(map(storage_id, model.parameters()))
        seen = {id(each) for each in (self._recipe, *model.modules(), *held)}
        for name, namespace, skip in self._roots():
            yield from walk(name, namespace, seen, stops_at=self._is_plain, skip=skip)
        for name, module in model.named_modules():
            owner, buffers = f"model.{name}".rstrip("."), buffer_slots(module)
            for key in (key for key in list(buffers) if not is_persistent(module, key)):
                yield Attribute(owner, f"{owner}.{key}", buffers, key, False)

    def _is_state(self, tensor: Tensor) -> bool:
        """False for a result of the current pass, and for what shares a weight's memory."""
        if tensor.grad_fn or tensor.layout != torch.strided or is_wrapper(type(tensor)):
            return False
        return not (tensor.is_meta or is_freed(tensor) or storage_id(tensor) in self._memory)

    def _is_plain(self, value: Any) -> bool:
        """Whether it is numbers, text and tensors, in containers of a moderate size."""
        if type(value) in _SCALARS:
            return True
        pending, budget = [value], _MOST_VALUES
        while pending:
            item = pending.pop()
            if isinstance(item, CONTAINERS) and type(item) in CONTAINERS:
                if (budget := budget - len(item)) < 0:
                    return False
                pending += [*item, *item.values()] if isinstance(item, dict) else item
            elif isinstance(item, dict) and item is value:  # such as a defaultdict, set in place
                pending.append(dict(item))
            elif isinstance(item, Tensor):
                if not self._is_state(item):
                    return False
            elif not (_is_numeric_array(item) or _is_scalar(item)):
                return False
        return True

    def _can_save(self, place: Attribute) -> bool:
        is_rebuilt = place.value is not self._first.get(place.path)
        if is_rebuilt and isinstance(place.value, dict) and type(place.value) is not dict:
            return False
        return self._is_plain(place.value) and _bytes_in(place.value) <= _MOST_BYTES

    def _fingerprint(self, value: Any) -> Any:
        """None for what is no state. Of another object it has the type: its attributes follow."""
        if _is_scalar(value):
            return (repr(value),)
        if isinstance(value, Tensor):
            if not self._is_state(value):
                return None
            flat = value.detach().reshape(-1)
            total = flat[:: 1 + len(flat) // _ELEMENTS].sum().item()
            is_large = len(flat) > _ELEMENTS and not value.is_inference()
            return value.shape, repr(total), is_large and version(value)
        if _is_numeric_array(value):
            return value.shape, value.flat[:: 1 + value.size // _ELEMENTS].tobytes()
        if isinstance(value, CONTAINERS):
            members = value.values() if isinstance(value, dict) else value
            if not self._is_plain(value):
                return (len(value),)
            step = 1 if all(map(_is_scalar, members)) else 1 + len(value) // _MEMBERS
            return len(value), *map(self._fingerprint, itertools.islice(members, 0, None, step))
        return None if callable(value) and not isinstance(value, nn.Module) else type(value)


def _nothing() -> None:
    pass


def _is_scalar(value: Any) -> bool:
    return type(value) in _SCALARS or isinstance(value, np.number)


def _is_numeric_array(value: Any) -> bool:
    return type(value) is np.ndarray and value.dtype.kind in "bif"


def _value_at(place: Attribute) -> Any:
    try:
        return place.value
    except LookupError:
        return _ABSENT


def _bytes_in(value: Any) -> int:
    if isinstance(value, CONTAINERS):
        return sum(map(_bytes_in, value.values() if isinstance(value, dict) else value))
    return value.nbytes if isinstance(value, Tensor | np.ndarray) else 0


def _copied(value: Any) -> Any:
    """A container keeps its members, which an append does not change."""
    if isinstance(value, Tensor):
        return value.detach().clone() if value.nbytes <= _COPIED_BYTES else value
    is_large = isinstance(value, np.ndarray) and value.nbytes > _COPIED_BYTES
    return value if is_large else copy.copy(value)


def _overwrite(old: Any, new: Any) -> bool:
    """Give an object another's contents. False if it cannot hold them."""
    if old is new:
        return True
    if isinstance(old, Tensor) and isinstance(new, Tensor) and old.shape == new.shape:
        with torch.inference_mode(old.is_inference()), torch.no_grad():
            old.copy_(new)
    elif isinstance(old, np.ndarray) and np.shape(new) == old.shape:
        old[...] = new
    elif isinstance(old, dict | set) and isinstance(new, dict | set):
        old.clear()
        old.update(new)
    elif isinstance(old, list | deque) and isinstance(new, list | deque):
        old.clear()
        old.extend(new)
    else:
        return False
    return True
