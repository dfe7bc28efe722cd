"""When the host's allocator gives freed memory back to the system. Only glibc's can be told."""

import ctypes
import platform
from functools import cache

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def keep_freed_memory() -> None:
    """It would give a step's activations back, and fault them in again on the next."""
    if libc := _glibc():
        libc.mallopt(_M_TRIM_THRESHOLD, 64 << 20)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)  # as high as it would raise this by itself


def release_large_blocks_at_once() -> None:
    """Gathered weights come and go in sizes that fragment the heap. This costs page faults."""
    if libc := _glibc():
        libc.mallopt(_M_MMAP_THRESHOLD, 4 << 20)


def release_freed_memory() -> None:
    """It would keep the holes between live blocks, which an engine's flat buffers do not fit."""
    if libc := _glibc():
        libc.malloc_trim(0)


@cache
def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
