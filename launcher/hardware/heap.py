"""When the host's allocator gives freed memory back to the system. Only glibc's can be told."""

import ctypes
import platform
from functools import cache

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def keep_freed_memory() -> None:
    """Keep freed memory for the next step.

    By default glibc returns freed activations to the system, and the next step pays page faults to
    get them back.
    """
    if libc := _glibc():
        libc.mallopt(_M_TRIM_THRESHOLD, 64 << 20)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)  # as high as glibc would raise this by itself


def release_large_blocks_at_once() -> None:
    """Return each freed block of 4 MB or more to the system, at the cost of page faults.

    Gathered weights come and go in sizes that would otherwise fragment the heap.
    """
    if libc := _glibc():
        libc.mallopt(_M_MMAP_THRESHOLD, 4 << 20)


def release_freed_memory() -> None:
    """Return the holes between live blocks, which are too small for an engine's flat buffers."""
    if libc := _glibc():
        libc.malloc_trim(0)


@cache
def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
