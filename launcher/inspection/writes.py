"""See which parameters a piece of code writes to, and undo that where it must leave no trace."""

from collections.abc import Callable, Iterable, Sequence
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor, nn

from launcher.base.callers import is_engine_calling
from launcher.base.nested import flat_tensors
from launcher.distributed.shard import Shard
from launcher.distributed.torch_internals.dispatch import (
    TorchDispatchMode,
    without_torch_function,
    written_arguments,
)
from launcher.distributed.torch_internals.tensors import (
    RAW_DATA,
    is_freed,
    is_same_memory,
    local_part,
    storage_id,
    version,
)
from launcher.strategies import Strategy

_GRID_COLUMNS = 1021  # a prime: over an even number, equal changes of a high bit would cancel
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class WriteTracker:
    """Finds writes by the version counters of the parameters, which costs next to nothing.

    `parameter.data` has a counter of its own, so each use of it is followed as well.
    """

    def __init__(self, strategy: Strategy) -> None:
        self._strategy = strategy
        self._aliases: list[tuple[Tensor, Tensor | None]] = []  # None stands for a known write
        self._displaced: dict[int, tuple[Tensor, Tensor]] = {}  # by id, each with its own memory
        self._before_alias: Callable[[str], None] | None = None
        setattr(nn.Parameter, "data", property(_get_data, _set_data))  # noqa: B010

    def start(self, before_alias: Callable[[str], None] | None = None) -> None:
        """`before_alias` is told of a parameter as its `.data` is taken, so before any write."""
        global _watching
        self._before = self._versions()
        self._before_alias, _watching = before_alias, self

    def stop(self) -> dict[str, Tensor]:
        """The parameters that have been written to since `start`, by name."""
        global _watching
        _watching = None
        (known, old), (named, new) = self._before, self._versions()
        if new == old and not (self._aliases or self._displaced):  # as in nearly every pass
            return {}
        with without_torch_function():
            self._apply_assignments()
            aliased = {id(p) for p, alias in self._aliases if alias is None or version(alias)}
        self._aliases = []
        before = {id(p): number for (_, p), number in zip(known, old, strict=True)}
        return {
            name: p
            for (name, p), number in zip(named, new, strict=True)
            if id(p) in aliased or number != before.get(id(p), 0)
        }

    def _versions(self) -> tuple[list[tuple[str, Tensor]], list[int]]:
        """The parameters that the recipe can see, and their version counters."""
        named = list(self._strategy.visible_parameters())
        with without_torch_function():
            return named, list(map(version, map(itemgetter(1), named)))

    def _apply_assignments(self) -> None:
        """An engine goes on using a parameter's old memory, so assigned values must move there."""
        shards = self._strategy.capabilities.shards if self._displaced else ()
        while self._displaced:
            parameter, memory = self._displaced.popitem()[1]
            if is_same_memory(parameter, memory) and "weights" not in shards:
                continue  # other values were swapped in, and out again
            self._aliases.append((parameter, None))
            if shards and memory.shape == parameter.shape:
                if not is_freed(memory):
                    memory.copy_(parameter.detach())
                RAW_DATA.__set__(parameter, memory)

    def note_assignment(self, parameter: Tensor) -> None:
        if not is_engine_calling():
            self.note(parameter, memory := RAW_DATA.__get__(parameter))
            self._displaced.setdefault(id(parameter), (parameter, memory))

    def note_write(self, parameter: Tensor) -> None:
        self._aliases.append((parameter, None))

    def name_of(self, tensor: Tensor) -> str | None:
        return next((n for n, p in self._strategy.visible_parameters() if p is tensor), None)

    def note(self, parameter: Tensor, alias: Tensor) -> None:
        if is_engine_calling():
            return
        self._aliases.append((parameter, alias))
        if self._before_alias and (name := self.name_of(parameter)):
            self._before_alias(name)


_watching: WriteTracker | None = None


def _get_data(parameter: nn.Parameter) -> Any:
    alias = RAW_DATA.__get__(parameter)
    if not torch.compiler.is_compiling() and _watching:
        _watching.note(parameter, alias)
    return alias


def _set_data(parameter: nn.Parameter, value: Tensor) -> None:
    # `Module.to` assigns each parameter to itself when there is nothing to convert.
    if not torch.compiler.is_compiling() and _watching and not is_same_memory(parameter, value):
        _watching.note_assignment(parameter)
    RAW_DATA.__set__(parameter, value)


class BeforeWrites(TorchDispatchMode):
    """Tells `before_write` of the parameters whose memory an operation is about to write to."""

    def __init__(self, strategy: Strategy, before_write: Callable[[list[str]], None]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._strategy, self._before_write = strategy, before_write

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with without_torch_function():
            written = flat_tensors(written_arguments(func, args, kwargs))
            if written and not is_engine_calling():
                places, visible = set(map(_memory_of, written)), self._strategy.visible_parameters()
                self._before_write([name for name, p in visible if _memory_of(p) in places])
            return func(*args, **kwargs)


def _memory_of(tensor: Tensor) -> int:
    return storage_id(local_part(tensor))


def checksum(tensor: Tensor) -> str:
    values = tensor.detach()
    return repr([values.sum(dtype=torch.float64).item(), values.float().norm().item()])


def bit_checksum(values: Tensor) -> Tensor:
    """A sum of the bit patterns, on the device. No rounding can hide a change from it.

    Changes in opposite directions must not cancel, so the rows and columns of a grid are summed,
    and each sum has a factor of its own. That needs no temporary of the tensor's size.
    """
    bits = values.view(_INTEGERS[values.dtype.itemsize]).reshape(-1)
    if whole := len(bits) - len(bits) % _GRID_COLUMNS:
        grid = bits[:whole].view(-1, _GRID_COLUMNS)
        bits = torch.cat([*(grid.sum(axis, dtype=bits.dtype) for axis in (0, 1)), bits[whole:]])
    odd = torch.arange(1, 2 * len(bits) + 1, 2, device=bits.device)
    return (odd * odd * bits).sum()


class WeightBackup:
    """Host copies of this rank's shards of some parameters, masters and working copies alike."""

    def __init__(self, strategy: Strategy) -> None:
        self._strategy = strategy
        self._values: dict[str, list[Tensor]] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._values

    def keep(self, names: Iterable[str]) -> None:
        """Copy those of the parameters that have not been copied yet."""
        if new := set(names) - self._values.keys():
            with without_torch_function():
                for shard in self._shards(new):
                    copies = self._values.setdefault(shard.name, [])
                    copies.append(shard.values.to("cpu", copy=True))

    def restore(self) -> None:
        """Put the values back, bit for bit."""
        for shard in self._shards(set(self._values)) if self._values else []:
            with shard.writing() as values:
                values.copy_(self._values[shard.name].pop(0))
        self._values = {}

    def _shards(self, names: set[str]) -> Sequence[Shard]:
        shards = (*self._strategy.shards(), *self._strategy.working_shards())
        return [shard for shard in shards if shard.name in names]
