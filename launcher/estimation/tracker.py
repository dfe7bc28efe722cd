"""Run code on fake tensors, and track the memory that real ones would take."""

import warnings
import weakref
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from launcher.base.callers import users_line
from launcher.base.nested import flat_tensors
from launcher.distributed.torch_internals.dispatch import TorchDispatchMode
from launcher.distributed.torch_internals.tensors import is_dtensor, local_part
from launcher.distributed.torch_internals.tracing import (
    READ_SCALAR,
    converting_fake_modules,
    fake_tensors,
    is_fake,
    is_inferring_shapes,
    outside_tracing,
)

_INDEXING = (torch.ops.aten.index, torch.ops.aten.index_put, torch.ops.aten.index_put_)


@dataclass(eq=False)
class _Allocation:
    """One tensor storage. It counts as activations until it is labelled as something else."""

    size: int = 0
    part: str = "activations"


class MemoryTracker(TorchDispatchMode):
    """A dispatch mode that records every allocation and release, for `tracing.trace`.

    Inside `tracing()`, new floating-point tensors are fake, and so is everything computed from
    them. What depends only on the batch, such as a mask or a token count, is really computed, so
    that a model can branch on it.
    """

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.guesses: list[str] = []  # the user's lines that branched on a fake value
        self._fake = fake_tensors()
        self._live: dict[int, _Allocation] = {}
        self._changes: list[tuple[_Allocation, int]] = []

    @contextmanager
    def tracing(self) -> Iterator[None]:
        resize = torch.UntypedStorage.resize_

        def resized(storage: torch.UntypedStorage, size: int) -> Any:
            if allocation := self._live.get(id(storage)):  # FSDP unshards by resizing a storage
                allocation.part = "weights"
                self._set(allocation, size)
            return resize(storage, size)

        with (
            patch.object(torch.UntypedStorage, "resize_", resized),
            converting_fake_modules(),
            warnings.catch_warnings(),
            self._fake,
            self,
        ):
            warnings.filterwarnings("ignore", ".* FakeTensor")
            yield

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is torch.ops.prim.device.default or is_inferring_shapes(self._fake):
            return func(*args, **kwargs)
        inputs = flat_tensors([args, kwargs])
        if any(map(is_dtensor, inputs)):
            return NotImplemented  # DTensor then dispatches again, with its local tensors
        if func is READ_SCALAR and is_fake(args[0]):
            if args[0].dtype == torch.bool:
                self.guesses += filter(None, [users_line()])
                return False
            if args[0].is_floating_point():
                return 1.0
        if _can_run_for_real(func, inputs, kwargs):
            with outside_tracing():
                result = func(*args, **kwargs)
        else:
            result = func(*_without_masks(func, args), **kwargs)
        for tensor in flat_tensors(result):
            self._allocation_of(tensor)
        return result

    def label(self, tensors: Iterable[Tensor], part: str) -> None:
        for tensor in tensors:
            self._allocation_of(local_part(tensor)).part = part

    def restart(self) -> None:
        """Clear the history, so that peaks are measured from the allocations that are live now."""
        self._changes = [(allocation, allocation.size) for allocation in self._live.values()]

    def peaks(self) -> tuple[dict[str, int], dict[str, int]]:
        """Return each category's maximum bytes, and its bytes when the total was highest."""
        now: Counter[str] = Counter()
        maxima: Counter[str] = Counter()
        at_peak = now.copy()
        for allocation, change in self._changes:
            now[allocation.part] += change
            maxima[allocation.part] = max(maxima[allocation.part], now[allocation.part])
            if now.total() > at_peak.total():
                at_peak = now.copy()
        return maxima, at_peak

    def _allocation_of(self, tensor: Tensor) -> _Allocation:
        if tensor.layout != torch.strided or tensor.is_meta:
            return _Allocation()
        storage = tensor.untyped_storage()
        if (allocation := self._live.get(id(storage))) is None:
            allocation = self._live[id(storage)] = _Allocation()
            self._set(allocation, storage.nbytes())
            weakref.finalize(storage, self._free, id(storage))
        return allocation

    def _free(self, key: int) -> None:
        self._set(self._live.pop(key), 0)

    def _set(self, allocation: _Allocation, size: int) -> None:
        self._changes.append((allocation, size - allocation.size))
        allocation.size = size


def _can_run_for_real(func: Any, inputs: list[Tensor], kwargs: dict[str, Any]) -> bool:
    if inputs:
        return not any(map(is_fake, inputs))
    # uint8 stays fake, because engines allocate their buffers in that dtype.
    is_index = kwargs.get("dtype") in (torch.bool, torch.int32, torch.int64)
    is_range = getattr(func, "overloadpacket", None) is torch.ops.aten.arange
    return is_index or is_range or kwargs.get("device") == torch.device("meta")


def _without_masks(func: Any, args: Any) -> Any:
    """Replace real boolean masks with their indices, since a mask cannot index a fake tensor."""
    if getattr(func, "overloadpacket", None) not in _INDEXING:
        return args
    indices: list[Tensor | None] = []
    for index in args[1]:
        is_mask = index is not None and index.dtype == torch.bool and not is_fake(index)
        with outside_tracing():
            indices += index.nonzero().unbind(1) if is_mask else [index]
    return (args[0], indices, *args[2:])
