"""Text for the language-model recipes, and token files that are read without being loaded."""

import os
import sys
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from launcher.text import read_chunks

IGNORED = -100  # the target that cross_entropy leaves out


def text_chunks(path: Path | None) -> Iterator[str]:
    """A file's text; without one, the documentation that ships inside Python."""
    if path is not None:
        yield from read_chunks(path)
        return
    from pydoc_data.topics import topics

    for name in sorted(topics):
        yield topics[name]


def identity(path: Path | None) -> object:
    """What the text depends on, for the cache."""
    return path or sys.version


class TokenFile:
    """A file of token ids, read in slices. A memory map would count towards the rank's memory."""

    def __init__(self, path: Path, dtype: str) -> None:
        self._dtype = np.dtype(dtype)
        self._length = path.stat().st_size // self._dtype.itemsize
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)

    def __len__(self) -> int:
        return self._length

    def read(self, start: int, end: int) -> Tensor:
        size = self._dtype.itemsize
        data = os.pread(self._descriptor, (end - start) * size, start * size)
        return torch.from_numpy(np.frombuffer(data, self._dtype).astype(np.int64))


def spread(numbers: Sequence[int], most: int | None) -> Sequence[int]:
    """All of the numbers, or exactly `most` that are evenly spaced."""
    if most is None or len(numbers) <= most:
        return numbers
    return [numbers[place * len(numbers) // most] for place in range(most)]
