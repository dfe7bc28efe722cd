"""Checksums of samples, by which ranks see that they have the same data."""

import dataclasses
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

_MOST_ELEMENTS, _MOST_MEMBERS = 4096, 256  # of one array, and of one container
_BITS = 24  # the ranks' message is in fp32


def fingerprint(samples: Any) -> int:
    checksum = 0
    for piece in _pieces(samples):
        checksum = zlib.crc32(piece, checksum)
    return checksum % (1 << _BITS)


def _pieces(value: Any) -> Iterator[bytes]:
    if isinstance(value, Tensor) and value.layout == torch.strided:
        flat = value.detach().reshape(-1)
        spread = flat[:: 1 + len(flat) // _MOST_ELEMENTS].cpu().contiguous()
        yield spread.clone().view(torch.uint8).numpy().tobytes()
    elif isinstance(value, str | bytes | int | float | np.generic):
        yield repr(value).encode()
    elif isinstance(value, Mapping):
        yield from _pieces([value[key] for key in sorted(value, key=str)])
    elif isinstance(value, list | tuple):
        for member in value[:: 1 + len(value) // _MOST_MEMBERS]:
            yield from _pieces(member)
    elif hasattr(value, "__array_interface__") and (array := np.asarray(value)).dtype != object:
        yield array.flat[:: 1 + array.size // _MOST_ELEMENTS].tobytes()  # images too
    elif dataclasses.is_dataclass(value) or hasattr(value, "__dict__"):
        fields = getattr(value, "__dict__", None) or dataclasses.asdict(value)
        yield from _pieces(
            {k: v for k, v in fields.items() if not hasattr(v, "__dict__") or isinstance(v, Tensor)}
        )
