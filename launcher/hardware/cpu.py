import ctypes
import platform
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch

from launcher.hardware.base import Hardware
from launcher.hardware.cpu_kernels import WidenedKernels, has_fast_kernels, widened_attention
from launcher.runs.place import Place

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


class CPU(Hardware):
    @contextmanager
    def activate(self, place: Place) -> Iterator[None]:
        _keep_freed_memory()
        with super().activate(place), widened_attention():
            yield

    def compute_context(self, dtype: torch.dtype) -> AbstractContextManager[Any]:
        return nullcontext() if has_fast_kernels(dtype) else WidenedKernels(dtype)


def _keep_freed_memory() -> None:
    """glibc would give a step's activations back to the system, and fault them in again."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_TRIM_THRESHOLD, 64 << 20)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)  # as high as it would raise this by itself
