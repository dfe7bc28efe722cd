"""The shuffled order of the samples, and the split of a global batch between ranks."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from launcher.data.seeding import derive

_ROUNDS = 8
_BLOCK = 1 << 12


class Permutation:
    """A seeded shuffle of `range(size)` that is computed in blocks, and never stored in full.

    A Feistel network permutes the range up to the next power of four. Values beyond `size` go
    through it again (cycle walking).
    """

    def __init__(self, size: int, seed: int) -> None:
        self.size = size
        self._half = np.uint64(max(2, ((size - 1).bit_length() + 1) // 2))
        self._keys = [np.uint64(derive(seed, turn)) for turn in range(_ROUNDS)]
        self._start = 0
        self._block: NDArray[np.int64] = np.empty(0, np.int64)
        self._precomputed: dict[tuple[int, int], NDArray[np.int64]] = {}

    def __getitem__(self, part: slice) -> NDArray[np.int64]:
        start, stop = part.start, part.stop
        if not self._start <= start <= stop <= self._start + len(self._block):
            end = min(self.size, max(stop, start + _BLOCK))
            self._start, self._block = start, self._compute(np.arange(start, end))
        return self._block[start - self._start : stop - self._start]

    def every(self, stride: int, start: int, stop: int) -> NDArray[np.int64]:
        """Return a slice, and precompute the same slice of later batches, `stride` apart.

        With many ranks, each would use only a sliver of the contiguous blocks of `__getitem__`.
        """
        if (start, stop) not in self._precomputed:
            if len(self._precomputed) > _BLOCK:  # drop the slices that other workers have loaded
                self._precomputed.clear()
            length = stop - start
            starts = range(start, self.size - length + 1, stride)[: -(-_BLOCK // length)]
            rows = self._compute(np.add.outer(starts, np.arange(length)))
            self._precomputed |= {
                (at, at + length): row for at, row in zip(starts, rows, strict=True)
            }
        return self._precomputed.pop((start, stop))

    def _compute(self, positions: NDArray[np.int64]) -> NDArray[np.int64]:
        values = self._scramble(positions.astype(np.uint64))
        while (outside := values >= self.size).any():
            values[outside] = self._scramble(values[outside])
        return values.astype(np.int64)

    def _scramble(self, values: NDArray[np.uint64]) -> NDArray[np.uint64]:
        mask = (np.uint64(1) << self._half) - np.uint64(1)
        left, right = values >> self._half, values & mask
        for key in self._keys:
            mixed = (right + key) * np.uint64(0x9E3779B97F4A7C15)
            mixed = (mixed ^ (mixed >> np.uint64(32))) * np.uint64(0xD6E8FEB86659FD93)
            left, right = right, left ^ (mixed >> (np.uint64(64) - self._half))
        scrambled: NDArray[np.uint64] = (left << self._half) | right
        return scrambled


@dataclass(frozen=True)
class Split:
    """How a global batch is cut into micro-batches, and which of them go to one data rank."""

    batch_size: int
    micro_batch_size: int | None
    rank: int
    ranks: int

    @property
    def largest_micro_batch(self) -> int:
        share = -(-self.batch_size // self.ranks)
        return min(share, self.micro_batch_size or share)

    def micro_batches(self, size: int) -> list[range]:
        """Return this rank's micro-batches of a global batch of `size` samples, as index ranges.

        If `micro_batch_size` is at most a rank's share, the cuts do not depend on the number of
        ranks, so neither do dropout and BatchNorm.
        """
        limit = self.micro_batch_size
        if limit is None or limit > -(-self.batch_size // self.ranks):
            share = self._share(size)
            return [share] if share else []
        return [
            range(i * limit, min(size, (i + 1) * limit)) for i in self._share(-(-size // limit))
        ]

    def _share(self, count: int) -> range:
        each, extra = divmod(count, self.ranks)
        start = self.rank * each + min(self.rank, extra)
        return range(start, start + each + (self.rank < extra))
