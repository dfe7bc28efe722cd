"""Tune when malloc returns freed host memory to the system. Without glibc, this does nothing.

`CPU` sets the policy for training, and the worker changes it while it builds the model.
"""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_HIGHEST_THRESHOLD = 32 << 20  # as high as glibc would raise it by itself
_mmap_threshold = _HIGHEST_THRESHOLD  # blocks of this size or more get their own mmap


def keep_freed_memory() -> None:
    """Keep freed memory for the next step.

    By default glibc returns freed activations to the system, and the next step pays page faults to
    get them back.
    """
    if libc := _glibc():
        libc.mallopt(_M_TRIM_THRESHOLD, 64 << 20)
    _set_mmap_threshold(_HIGHEST_THRESHOLD)


def release_large_blocks_at_once() -> None:
    """Return each freed block of 4 MB or more to the system, at the cost of page faults.

    Gathered weights come and go in sizes that would otherwise fragment the heap.
    """
    _set_mmap_threshold(4 << 20)


@contextmanager
def allocating_with_mmap() -> Iterator[None]:
    """Allocate with mmap: for a model's worth of tensors that are freed untouched or one by one.

    In the heap they would leave holes that later tensors just fail to fit, until it is as large as
    all of them together.
    """
    before = _mmap_threshold
    _set_mmap_threshold(128 << 10)
    try:
        yield
    finally:
        _set_mmap_threshold(before)


def _set_mmap_threshold(size: int) -> None:
    global _mmap_threshold
    _mmap_threshold = size
    if libc := _glibc():
        libc.mallopt(_M_MMAP_THRESHOLD, size)


def release_freed_memory() -> None:
    """Return the holes between live blocks, which are too small for an engine's flat buffers."""
    if libc := _glibc():
        libc.malloc_trim(0)


@cache
def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
