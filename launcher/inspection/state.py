"""State that a recipe keeps in plain attributes: its own, its modules', its data's, its file's.

What training has changed goes into each checkpoint. All else is built again by the recipe, so an
argument that a resume overrides takes effect.
"""

import copy
import itertools
import sys
import zlib
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from inspect import ismodule
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from launcher.base.attributes import CONTAINERS, MODULE_BOOKKEEPING, Attribute, is_library, walk
from launcher.distributed.torch_internals.dispatch import without_torch_function
from launcher.distributed.torch_internals.modules import buffer_slots, is_persistent
from launcher.distributed.torch_internals.tensors import is_freed, is_wrapper, storage_id, version
from launcher.recipe import Recipe

HANDLED_ELSEWHERE = "launcher_looks_after"
"""An attribute of a module whose state the launcher keeps right in some other way."""

_DEEPSPEED_PREFIXES = ("ds_", "applied_pre_backward")  # counters that it keeps on each module
_SCALARS = frozenset({bool, int, float, str, type(None)})
_MOST_VALUES = 20_000  # in a container that is compared member by member
_MOST_SAVED_VALUES, _TENSOR_COST = 2_000_000, 100  # in one that is saved, and what a tensor counts
_MOST_BYTES = 1 << 30  # of one attribute's tensors
_COPIED_BYTES = 1 << 20  # of a tensor that a snapshot copies. It only refers to a larger one.
_HASHED_BYTES = 1 << 20  # of a tensor or an array, that a fingerprint reads
_MEMBERS = 64  # of a container, that a fingerprint looks at unless it is exact
DATA = "train.data"  # the path of the training data
_ABSENT = object()


class Fingerprints(dict[str, Any]):
    """By path, for each attribute, something that compares unequal once its value changes."""

    is_exact = False
    """Whether large arrays and containers were read whole, as a save needs."""


class Change(NamedTuple):
    """An attribute's new value, and how to give it to the same attribute in another process."""

    value: Any
    is_in_place: bool  # whether it is still the first object, to which others may refer


class RecipeState:
    """Finds the attributes that training changes, for checkpoints and for undoing passes.

    The `Inspector` makes it once the engine has the model, and before anything is restored.
    """

    def __init__(self, recipe: Recipe, model: nn.Module) -> None:
        self._recipe, self._model = recipe, model
        self._data: dict[str, Any] = {}
        self._memory: set[int] = set()  # of the model's own tensors, whose views are no state
        self._ignored: set[str] = set()
        self._varying: dict[str, Attribute] = {}  # what has been seen to change
        self._first: dict[str, Any] = {}
        self._initial = self._as_loaded = Fingerprints()
        self._unread: Fingerprints | None = None  # until the first step

    def start(self, data: Any) -> None:
        """Take the recipe and its training data as they are now for their initial state."""
        self._data = {"data": data}
        self._first = {place.path: place.value for place in self._attributes()}
        self._initial = self._unread = self.fingerprints(exact=True)
        self._as_loaded = self.fingerprints()  # when the loader's workers last got their copies

    def fingerprints(self, *, exact: bool = False) -> Fingerprints:
        with without_torch_function():
            found = Fingerprints(
                (at.path, self._fingerprint(at.value, exact)) for at in self._attributes()
            )
        found.is_exact = exact
        return found

    def changed_since(self, earlier: Fingerprints) -> dict[str, Attribute]:
        """By path. What is inside an object that has itself been replaced is left out."""
        changed: dict[str, Attribute] = {}
        replaced: set[str] = set()
        with without_torch_function():
            for place in self._attributes():
                now = self._fingerprint(place.value, earlier.is_exact)
                if place.owner in replaced:
                    replaced.add(place.path)
                elif now is not None and now != earlier.get(place.path):
                    replaced.add(place.path)
                    changed[place.path] = place
        return {path: place for path, place in changed.items() if path not in self._ignored}

    def ignore_changes_from_reading(self) -> None:
        """What the data changes in itself before the first step, it changes again on a resume."""
        if self._unread is not None:
            changed, self._unread = self.changed_since(self._unread), None
            self._ignored.update(path for path in changed if path.startswith(DATA))

    def ignore_set_up_flags(self, changed: Collection[Attribute]) -> None:
        """A flag that a first pass sets, and nothing beside it, stands for work such as adding a
        hook. A resumed run must do that again.
        """
        learning = {place.owner for place in changed if not isinstance(place.value, bool)}
        flags = (place for place in changed if place.owner not in learning)
        self._ignored.update(place.path for place in flags if place.key != "training")

    def changes_to_data(self) -> list[str]:
        return [path for path in self.changed_since(self._as_loaded) if path.startswith(DATA)]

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

    def was_saveable(self, path: str) -> bool:
        """Whether an attribute has been seen to change while a checkpoint could still hold it."""
        return path in self._varying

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
        self._note_deliberate_changes()

    @contextmanager
    def changing_data(self) -> Iterator[None]:
        """Around a callback's hook that may change the data, after which the loader restarts."""
        is_before_first_step = self._unread is not None
        self.ignore_changes_from_reading()
        yield
        self._unread = Fingerprints() if is_before_first_step else None
        self._note_deliberate_changes()

    def _note_deliberate_changes(self) -> None:
        self._as_loaded = self.fingerprints()
        if self._unread is not None:
            self._unread = self.fingerprints(exact=True)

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
            if HANDLED_ELSEWHERE not in (own := vars(module)):
                engines = (
                    key
                    for key in own.keys() - MODULE_BOOKKEEPING
                    if key.startswith(_DEEPSPEED_PREFIXES)
                )
                yield f"model.{name}".rstrip("."), own, MODULE_BOOKKEEPING.union(engines)
        home = type(self._recipe).__module__
        if not is_library(home) and home in sys.modules and home != "__main__":
            own = vars(sys.modules[home])
            imported = (key for key in own if callable(own[key]) or ismodule(own[key]))
            yield home, own, frozenset({*imported, *(key for key in own if key.startswith("__"))})
        defined = getattr(sys.modules.get(home), "__dict__", {}).values()
        classes = [each for each in defined if isinstance(each, type) and each.__module__ == home]
        for kind in dict.fromkeys([*type(self._recipe).__mro__, *classes]):
            if not is_library(kind.__module__):
                yield f"{kind.__module__}.{kind.__qualname__}", _ClassAttributes(kind), frozenset()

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

    def _is_plain(self, value: Any, budget: int = _MOST_VALUES, tensor_cost: int = 0) -> bool:
        """Whether it is numbers, text and tensors, in containers of a moderate size."""
        if type(value) in _SCALARS:
            return True
        pending = [value]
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
                budget -= tensor_cost
            elif _is_numeric_array(item):
                budget -= tensor_cost
            elif not _is_scalar(item):
                return False
        return budget >= 0

    def _can_save(self, place: Attribute) -> bool:
        is_rebuilt = place.value is not self._first.get(place.path)
        if is_rebuilt and isinstance(place.value, dict) and type(place.value) is not dict:
            return False
        is_plain = self._is_plain(place.value, _MOST_SAVED_VALUES, _TENSOR_COST)
        return is_plain and _bytes_in(place.value) <= _MOST_BYTES

    def _fingerprint(self, value: Any, is_exact: bool) -> Any:
        """None for what is no state. Of another object it has the type: its attributes follow."""
        if _is_scalar(value):
            return (repr(value),)
        if isinstance(value, Tensor):
            return _tensor_fingerprint(value) if self._is_state(value) else None
        if _is_numeric_array(value):
            is_whole = is_exact and value.nbytes <= _MOST_BYTES
            read = value if is_whole else value.flat[:: 1 + value.nbytes // _HASHED_BYTES]
            return value.shape, zlib.crc32(np.ascontiguousarray(read).data)
        if isinstance(value, CONTAINERS):
            members = [*value, *value.values()] if isinstance(value, dict) else value
            if not self._is_plain(value):
                return (len(value),)
            step = 1 if is_exact or all(map(_is_scalar, members)) else 1 + len(value) // _MEMBERS
            chosen = itertools.islice(members, 0, None, step)
            return len(value), *(self._fingerprint(member, is_exact) for member in chosen)
        return None if callable(value) and not isinstance(value, nn.Module) else type(value)


class _ClassAttributes(dict[str, Any]):
    """A class's own data attributes, as a namespace that can be written to."""

    def __init__(self, kind: type) -> None:
        self._kind = kind
        super().__init__(
            (key, None)
            for key, value in vars(kind).items()
            if not (key.startswith(("__", "_abc_")) or callable(value) or hasattr(value, "__get__"))
        )

    def __getitem__(self, key: str) -> Any:
        return vars(self._kind)[key]

    def __setitem__(self, key: str, value: Any) -> None:
        setattr(self._kind, key, value)

    def __delitem__(self, key: str) -> None:
        delattr(self._kind, key)


def _tensor_fingerprint(tensor: Tensor) -> tuple[Any, ...]:
    """A small one is hashed whole. A large one is sampled, and known by its memory and version."""
    step = 1 + tensor.nbytes // _HASHED_BYTES
    read = _every(step, tensor.detach()).cpu().clone(memory_format=torch.contiguous_format)
    identity = step > 1 and (storage_id(tensor), tensor.is_inference() or version(tensor))
    return tensor.shape, zlib.crc32(read.view(torch.uint8).numpy().data), identity


def _every(step: int, tensor: Tensor) -> Tensor:
    """One element in `step`, flattened. Flattening a permuted data set first would copy it all."""
    for dim in range(0 if tensor.is_contiguous() else tensor.ndim):
        stride = max(1, min(step, tensor.shape[dim]))
        tensor, step = tensor[(*[slice(None)] * dim, slice(None, None, stride))], -(-step // stride)
    return tensor.reshape(-1)[::step]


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
