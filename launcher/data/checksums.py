"""Cheap checksums of samples, to detect data that differs between ranks or across a resume.

Large arrays and containers are subsampled with a stride.
"""

import dataclasses
import math
import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from launcher.base.nested import flat_tensors

_MAX_ELEMENTS, _MAX_MEMBERS = 4096, 256  # read from one array, and from one container
_BITS = 24  # ranks exchange checksums as fp32, which holds 24 bits exactly
_TOLERANCE = 1e-4  # relative to a sample's norm
_HUGE = 1e30

Piece = bytes | np.ndarray


def sample_checksum(samples: Any) -> int:
    """Return a checksum without tolerance for rounding, for ranks to compare."""
    return _checksum(_pieces(samples)) % (1 << _BITS)


def bytes_of(sample: Any) -> int:
    """Estimate a sample's size: its tensors' bytes, or the bytes that a digest reads if more."""
    tensors = sum(
        tensor.nbytes for tensor in flat_tensors(sample) if tensor.layout == torch.strided
    )
    return max(tensors, sum(len(p) if isinstance(p, bytes) else p.nbytes for p in _pieces(sample)))


class Digest(NamedTuple):
    """A sample's summary in a `DataFingerprint`, which tolerates another machine's rounding.

    Floats are compared by a weighted sum and a norm, and everything else by an exact checksum.
    """

    checksum: int  # of everything but the floats
    weighted_sum: float
    norm: float

    @classmethod
    def of(cls, sample: Any) -> "Digest":
        pieces = list(_pieces(sample))
        floats = np.concatenate([[], *filter(_is_float, pieces)], dtype=np.float64)
        floats = np.nan_to_num(floats).clip(-_HUGE, _HUGE)
        checksum = _checksum(piece for piece in pieces if not _is_float(piece))
        weights = np.cos(np.arange(len(floats)))
        return cls(checksum, float((floats * weights).sum()), math.sqrt(np.square(floats).sum()))

    def matches(self, other: "Digest") -> bool:
        distance = math.dist((self.weighted_sum, self.norm), (other.weighted_sum, other.norm))
        return self.checksum == other.checksum and distance <= _TOLERANCE * self.norm


def _is_float(piece: Piece) -> bool:
    return isinstance(piece, np.ndarray) and piece.dtype.kind == "f"


def _checksum(pieces: Iterable[Piece]) -> int:
    checksum = 0
    for piece in pieces:
        checksum = zlib.crc32(piece if isinstance(piece, bytes) else piece.tobytes(), checksum)
    return checksum


def _pieces(value: Any) -> Iterator[Piece]:
    if isinstance(value, Tensor) and value.layout == torch.strided:
        flat = value.detach().reshape(-1)
        spread = flat[:: 1 + len(flat) // _MAX_ELEMENTS].cpu().contiguous()
        yield (
            spread.double() if spread.is_floating_point() else spread.clone().view(torch.uint8)
        ).numpy()
    elif isinstance(value, float | np.generic):
        yield np.array([value])
    elif isinstance(value, str | bytes | int):
        yield repr(value).encode()
    elif isinstance(value, Mapping):
        yield from _pieces([value[key] for key in sorted(value, key=str)])
    elif isinstance(value, list | tuple):
        for member in value[:: 1 + len(value) // _MAX_MEMBERS]:
            yield from _pieces(member)
    elif hasattr(value, "__array_interface__") and (array := np.asarray(value)).dtype != object:
        yield array.flat[:: 1 + array.size // _MAX_ELEMENTS]  # images too
    elif dataclasses.is_dataclass(value) or hasattr(value, "__dict__"):
        fields = getattr(value, "__dict__", None) or dataclasses.asdict(value)
        yield from _pieces(
            {k: v for k, v in fields.items() if not hasattr(v, "__dict__") or isinstance(v, Tensor)}
        )
