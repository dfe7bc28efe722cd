"""The manifest's index of tensors: which rank's file holds which elements.

A sharded tensor has a piece on every rank, so listing them all would cost tensors times ranks. Two
things avoid that. Ranks describe their pieces relative to their position among the shards, so that
most send rank 0 the same `PieceTable`, of which one copy travels. And the manifest stores a long
series of equal pieces as one entry.
"""

import math
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from operator import itemgetter
from typing import Any, NamedTuple

from launcher.base.errors import Failure

TensorIndex = dict[str, dict[str, Any]]
"""The manifest's `tensors`: for each key, the tensor's shape, dtype and pieces."""

_LONGEST_LISTED = 16  # pieces of a series that the manifest lists one by one


class Piece(NamedTuple):
    """The slice of one flattened tensor that a rank writes."""

    stem: str  # of the file's name
    start: int
    size: int
    shape: tuple[int, ...]  # this and the rest describe the whole tensor
    dtype: str
    order: tuple[int, int] | None


PieceTable = dict[str, Piece]
"""A rank's pieces by key. Each `start` has had `position * size` taken off."""


class _Series(NamedTuple):
    """`length` adjacent pieces of one size, in the files of ranks that are `stride` apart."""

    start: int
    size: int
    length: int
    stem: str
    rank: int
    stride: int

    @property
    def end(self) -> int:
        return self.start + self.length * self.size

    def as_json(self) -> list[dict[str, Any]]:
        first = {"file": file_name(self.stem, self.rank), "start": self.start, "size": self.size}
        entry = first | {"count": self.length, "stride": self.stride}
        if self.length > _LONGEST_LISTED:
            return [entry]
        return [_nth(entry, number) for number in range(self.length)]


def file_name(stem: str, rank: int) -> str:
    return f"{stem}-{rank:05d}.safetensors"


def relative_table(pieces: Mapping[str, Piece]) -> tuple[int, PieceTable]:
    """Return the rank's position, which is the number of most of its shards, and its table."""
    numbers = Counter(piece.start // piece.size for piece in pieces.values() if piece.size)
    position = max(numbers, key=numbers.__getitem__, default=0)
    return position, {k: p._replace(start=p.start - position * p.size) for k, p in pieces.items()}


def merge(
    tables: Iterable[tuple[PieceTable, Sequence[int]]], positions: Sequence[int]
) -> TensorIndex:
    """Build the index from each distinct table and its ranks, given every rank's position.

    Raises `Failure` unless the pieces cover each element exactly once.
    """
    described: dict[str, Piece] = {}
    series: dict[str, list[_Series]] = defaultdict(list)
    for table, ranks in tables:
        progressions = list(_progressions(sorted((positions[rank], rank) for rank in ranks)))
        for key, piece in table.items():
            described.setdefault(key, piece)
            series[key] += [
                _Series(piece.start + first * piece.size, piece.size, n, piece.stem, rank, stride)
                for first, n, rank, stride in progressions
            ]
    return {key: _entry(key, piece, sorted(series[key])) for key, piece in described.items()}


def _progressions(members: list[tuple[int, int]]) -> Iterator[tuple[int, int, int, int]]:
    """Cut (position, rank) pairs where positions skip or the ranks' spacing changes.

    Yields the first position, the length, the first rank and the stride of each part.
    """
    (first, rank), length, stride = members[0], 1, 1
    for position, member in members[1:]:
        if position == first + length and (length == 1 or member == rank + length * stride):
            length, stride = length + 1, (member - rank) // length
        else:
            yield first, length, rank, stride
            first, rank, length, stride = position, member, 1, 1
    yield first, length, rank, stride


def _entry(key: str, tensor: Piece, series: list[_Series]) -> dict[str, Any]:
    ends = [0, *(each.end for each in series)]
    if ends != [*(each.start for each in series), math.prod(tensor.shape)]:
        raise Failure(f"the strategy's shards do not hold each element of {key} exactly once.")
    return {
        "shape": list(tensor.shape),
        "dtype": tensor.dtype,
        "pieces": [piece for each in series for piece in each.as_json()],
        **({"order": list(tensor.order)} if tensor.order else {}),
    }


def format_of(tensors: TensorIndex) -> int:
    """The lowest checkpoint format that can hold this index."""
    if any("count" in piece for tensor in tensors.values() for piece in tensor["pieces"]):
        return 5
    return 3 if any("order" in tensor for tensor in tensors.values()) else 1


def pieces_from(tensor: Mapping[str, Any], start: int = 0) -> Iterator[dict[str, Any]]:
    """Yield an indexed tensor's single pieces in order, from the one that holds element `start`."""
    entries = tensor["pieces"]
    first = max(0, bisect_right(entries, start, key=itemgetter("start")) - 1)
    for entry in islice(entries, first, None):
        if "count" not in entry:
            yield entry
            continue
        skipped = max(0, start - entry["start"]) // max(1, entry["size"])
        yield from (_nth(entry, number) for number in range(skipped, entry["count"]))


def _nth(series: Mapping[str, Any], number: int) -> dict[str, Any]:
    stem, _, rank = series["file"].removesuffix(".safetensors").partition("-")
    return {
        "file": file_name(stem, int(rank) + number * series["stride"]),
        "start": series["start"] + number * series["size"],
        "size": series["size"],
    }
