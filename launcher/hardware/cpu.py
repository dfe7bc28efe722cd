"""`hardware=cpu`: any number of ranks on the host's processor, over gloo."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch

from launcher.distributed.place import Place
from launcher.hardware.base import Hardware
from launcher.hardware.cpu_kernels import UpcastKernels, has_fast_kernels, replaced_kernels
from launcher.hardware.heap import keep_freed_memory, release_large_blocks_at_once


class CPU(Hardware):
    """The host's processor. `fast_kernels` runs half-precision products in fp32 where faster."""

    def __init__(self, fast_kernels: bool = True, **common: Any) -> None:
        super().__init__(**common)
        self.fast_kernels = fast_kernels

    @contextmanager
    def activate(self, place: Place) -> Iterator[None]:
        keep_freed_memory()
        with super().activate(place), replaced_kernels() if self.fast_kernels else nullcontext():
            yield

    def favour_memory(self) -> None:
        release_large_blocks_at_once()

    def compute_context(self, dtype: torch.dtype) -> AbstractContextManager[Any]:
        upcasts = self.fast_kernels and not has_fast_kernels(dtype)
        return UpcastKernels(dtype) if upcasts else nullcontext()
