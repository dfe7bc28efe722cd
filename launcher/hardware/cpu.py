from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch

from launcher.distributed.place import Place
from launcher.hardware.base import Hardware
from launcher.hardware.cpu_kernels import WidenedKernels, has_fast_kernels, replaced_kernels
from launcher.hardware.heap import keep_freed_memory


class CPU(Hardware):
    @contextmanager
    def activate(self, place: Place) -> Iterator[None]:
        keep_freed_memory()
        with super().activate(place), replaced_kernels():
            yield

    def compute_context(self, dtype: torch.dtype) -> AbstractContextManager[Any]:
        return nullcontext() if has_fast_kernels(dtype) else WidenedKernels(dtype)
