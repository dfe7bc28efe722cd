"""Write a safetensors file one tensor at a time.

The library's writer wants every tensor in host memory at once, which a rank may not have room for.
"""

import hashlib
import json
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from launcher.base.errors import Failure
from launcher.base.files import replacing

_CODES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.complex64: "C64",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}
_CHUNK_ELEMENTS = 1 << 22


class Entry(NamedTuple):
    """One tensor of a file. Its elements are asked for only as it is written."""

    dtype: torch.dtype
    shape: Sequence[int]
    parts: Callable[[], Iterable[Tensor]]  # its elements, in order

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def check_dtypes(entries: Mapping[str, Entry]) -> None:
    for key, entry in entries.items():
        if entry.dtype not in _CODES:
            raise Failure(f"{key} is {entry.dtype}, which a checkpoint cannot hold.")


def write_tensors(
    path: Path, entries: Mapping[str, Entry], beat: Callable[[], None] = lambda: None
) -> dict[str, Any]:
    """Write the file atomically, and return its size and checksum."""
    # Widest first, so that every tensor is aligned for its dtype.
    ordered = sorted(entries.items(), key=lambda item: -item[1].dtype.itemsize)
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for key, entry in ordered:
        start, end = end, end + entry.nbytes
        header[key] = {
            "dtype": _CODES[entry.dtype],
            "shape": list(entry.shape),
            "data_offsets": [start, end],
        }
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    preamble = len(text).to_bytes(8, "little") + text

    digest = hashlib.sha256(preamble)
    with replacing(path) as file:
        file.write(preamble)
        for _, entry in ordered:
            for part in entry.parts():
                for chunk in part.detach().reshape(-1).split(_CHUNK_ELEMENTS):
                    data = chunk.to("cpu", entry.dtype).contiguous().view(torch.uint8).numpy().data
                    digest.update(data)
                    file.write(data)
                    beat()
        assert file.tell() == len(preamble) + end, "the parts do not add up to their shapes"
    return {"bytes": len(preamble) + end, "sha256": digest.hexdigest()}
