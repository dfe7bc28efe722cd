"""Tell whether held-out data repeats the training data because both were drawn from one seed."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sized
from contextlib import suppress
from typing import Any, NamedTuple

from torch.utils.data import DataLoader, IterableDataset

from launcher.base.nested import members_of
from launcher.data.checksums import bytes_of, sample_checksum
from launcher.data.seeding import derive, seed_host

_TRAINING_SAMPLES, _HELD_OUT_SAMPLES, _MOST_BYTES = 4096, 256, 16 << 20
_DEVIATIONS = 4  # by which two counts of repeats must differ not to do so by chance

Columns = dict[int, set[int]]
"""The fingerprints of some samples: of each member by its number, and of the whole under -1."""


class Overlap:
    """Counts the distinct values of held-out samples that the first training samples have too."""

    def __init__(self, training: Any) -> None:
        self._training, _ = _columns([training], "train_data", _TRAINING_SAMPLES)

    def of(self, sets: Iterable[Any]) -> "Repeats":
        columns, count = _columns(sets, "eval_data", _HELD_OUT_SAMPLES)
        return Repeats({n: len(own & self._training[n]) for n, own in columns.items()}, count)


class Repeats(NamedTuple):
    """By column, how many values of `samples` held-out samples are repeats."""

    counts: dict[int, int]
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


def _columns(sets: Iterable[Any], name: str, most: int) -> tuple[Columns, int]:
    columns: Columns = defaultdict(set)
    count = size = 0
    for data in sets:
        with suppress(Exception):  # opening the data names what is wrong with it
            for sample in itertools.islice(_samples(data, name), most):
                for number, part in enumerate([sample, *(members_of(sample) or [])], -1):
                    columns[number].add(sample_checksum(part))
                count, size = count + 1, size + bytes_of(sample)
                if size > _MOST_BYTES:
                    break
    return columns, count


def _samples(data: Any, name: str) -> Iterator[Any]:
    data = data.dataset if isinstance(data, DataLoader) else data
    seed_host(derive(name))  # samples that are drawn as they are read have seeds of their own
    is_indexed = isinstance(data, Sized) and hasattr(data, "__getitem__")
    if is_indexed and not isinstance(data, IterableDataset):
        return (data[index] for index in range(len(data)))
    return (sample for sample in data)
