"""Tell whether held-out data repeats the training data because both were drawn from one seed."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sized
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset

from launcher.base.nested import members_of
from launcher.data.checksums import bytes_of, sample_checksum
from launcher.data.seeding import derive, seed_host
from launcher.mixture import Mixture

_TRAINING_SAMPLES, _HELD_OUT_SAMPLES, _MOST_BYTES = 4096, 256, 16 << 20
_DEVIATIONS = 4  # by which two counts of repeats must differ not to do so by chance

_PAIRED_SAMPLES, _PAIRED_ELEMENTS = range(24, 257), 256  # of which a correlation is taken


class _Columns(NamedTuple):
    """The first samples of some data, by member. The whole sample is member -1."""

    checksums: dict[int, set[int]]
    values: dict[int, list[np.ndarray]]  # the first few numbers of each, where it has any
    samples: int


class Overlap:
    """Measures how much held-out data repeats the first training samples.

    An exact copy shows in equal checksums. Training data that adds noise or is normalised has none,
    but its samples still correlate with the held-out ones at the same positions.
    """

    def __init__(self, training: Any) -> None:
        sets = training.sources.values() if isinstance(training, Mixture) else [training]
        self._training = _columns(sets, "train_data", _TRAINING_SAMPLES)

    def of(self, sets: Iterable[Any]) -> "Repeats":
        own, training = _columns(sets, "eval_data", _HELD_OUT_SAMPLES), self._training
        counts = {
            ("equal", n): len(own.checksums[n] & training.checksums[n]) for n in own.checksums
        }
        for number, values in own.values.items():
            counts["correlated", number] = _explained_samples(values, training.values[number])
        return Repeats(counts, own.samples)


def _explained_samples(first: list[np.ndarray], second: list[np.ndarray]) -> int:
    """The number of pairs times their squared correlation: about 1 if they are independent."""
    pairs = min(len(first), len(second))
    if pairs not in _PAIRED_SAMPLES:
        return 0
    width = min(map(len, [*first[:pairs], *second[:pairs]]))
    x, y = (np.stack([row[:width] for row in rows[:pairs]]) for rows in (first, second))
    x, y = x - x.mean(axis=0), y - y.mean(axis=0)
    squares = np.square(x).sum() * np.square(y).sum()
    return int(pairs * (x * y).sum() ** 2 / squares) if 0 < squares < math.inf else 0


class Repeats(NamedTuple):
    """By measure and member, how many of `samples` held-out samples are repeats."""

    counts: dict[tuple[str, int], int]
    samples: int

    def exceed(self, other: "Repeats | None" = None) -> bool:
        """Whether they are clearly more than the other's; by default, than none.

        Labels and indices repeat under any seed, so only a difference says anything.
        """
        for column, count in self.counts.items():
            fewer = other.counts.get(column, 0) if other else 0
            is_most = not fewer and 2 * count >= self.samples > 0
            if is_most or count - fewer > _DEVIATIONS * math.sqrt(count + fewer):
                return True
        return False


def _columns(sets: Iterable[Any], name: str, most: int) -> _Columns:
    checksums: dict[int, set[int]] = defaultdict(set)
    values: dict[int, list[np.ndarray]] = defaultdict(list)
    count = size = 0
    for data in sets:
        with suppress(Exception):  # opening the data reports what is wrong with it
            for sample in itertools.islice(_samples(data, name), most):
                for number, part in enumerate([sample, *(members_of(sample) or [])], -1):
                    checksums[number].add(sample_checksum(part))
                    if _is_numeric(part) and count < _PAIRED_SAMPLES[-1]:
                        flat = part.reshape(-1)[:_PAIRED_ELEMENTS]
                        values[number].append(np.array(flat.tolist(), np.float64))
                count, size = count + 1, size + bytes_of(sample)
                if size > _MOST_BYTES:
                    break
    return _Columns(checksums, values, count)


def _is_numeric(part: Any) -> bool:
    if isinstance(part, torch.Tensor):
        return part.layout == torch.strided and not part.is_complex()
    return isinstance(part, np.ndarray) and part.dtype.kind in "biuf"


def _samples(data: Any, name: str) -> Iterator[Any]:
    data = data.dataset if isinstance(data, DataLoader) else data
    seed_host(derive(name))  # samples that are drawn as they are read have seeds of their own
    is_indexed = isinstance(data, Sized) and hasattr(data, "__getitem__")
    if is_indexed and not isinstance(data, IterableDataset):
        return (data[index] for index in range(len(data)))
    return (sample for sample in data)
