"""Stream tensors to a safetensors file one at a time, for checkpoints and exported models.

The library's own writer needs every tensor in host memory at once, which may not fit.
"""

import hashlib
import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from launcher.base.errors import Failure
from launcher.base.files import replacing, write_json

_DTYPE_CODES = {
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
FILE_BYTES = 5 * 10**9


class Entry(NamedTuple):
    """One tensor to be written. Its data is fetched only when the writer gets to it."""

    dtype: torch.dtype
    shape: Sequence[int]
    parts: Callable[[], Iterable[Tensor]]  # yields the elements in order, in one or more chunks

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def check_dtypes(entries: Mapping[str, Entry]) -> None:
    for key, entry in entries.items():
        if entry.dtype not in _DTYPE_CODES:
            raise Failure(f"{key} is {entry.dtype}, which a checkpoint cannot hold.")


def write_tensors(
    path: Path, entries: Mapping[str, Entry], heartbeat: Callable[[], None] = lambda: None
) -> dict[str, Any]:
    """Write the file atomically, and return its size and checksum."""
    with replacing(path) as file:
        return _write_and_hash(entries, heartbeat, file.write)


def describe(entries: Mapping[str, Entry], heartbeat: Callable[[], None]) -> dict[str, Any]:
    """Return the size and checksum that the file would have, without writing it."""
    return _write_and_hash(entries, heartbeat, lambda _: None)


def write_model(
    folder: Path, entries: Mapping[str, Entry], stem: str = "model", file_bytes: int = FILE_BYTES
) -> None:
    """Write STEM.safetensors, or several files and their index in Hugging Face's layout."""
    files: list[dict[str, Entry]] = [{}]
    used = 0
    for name, entry in entries.items():
        if files[-1] and used + entry.nbytes > file_bytes:
            files.append({})
            used = 0
        files[-1][name] = entry
        used += entry.nbytes

    names = [f"{stem}-{n + 1:05d}-of-{len(files):05d}.safetensors" for n in range(len(files))]
    single, index = f"{stem}.safetensors", f"{stem}.safetensors.index.json"
    by_file = {single: files[0]} if len(files) == 1 else dict(zip(names, files, strict=True))
    for name, file_entries in by_file.items():
        write_tensors(folder / name, file_entries)
    if len(files) > 1:
        weight_map = {key: name for name, file_entries in by_file.items() for key in file_entries}
        total = sum(entry.nbytes for entry in entries.values())
        write_json(folder / index, {"metadata": {"total_size": total}, "weight_map": weight_map})
    # Delete an earlier export that was sharded differently, since a loader could prefer its files.
    earlier = [single, *(path.name for path in folder.glob(f"{stem}-?????-of-?????.safetensors"))]
    for name in [*[index] * (len(files) == 1), *(n for n in earlier if n not in by_file)]:
        (folder / name).unlink(missing_ok=True)


def _write_and_hash(
    entries: Mapping[str, Entry], heartbeat: Callable[[], None], write: Callable[[Any], object]
) -> dict[str, Any]:
    digest, size = hashlib.sha256(), 0
    for data in _serialise(entries):
        digest.update(data)
        write(data)
        size += len(data)
        heartbeat()
    return {"bytes": size, "sha256": digest.hexdigest()}


def _serialise(entries: Mapping[str, Entry]) -> Iterator[bytes | memoryview]:
    # Widest first, so that every tensor is aligned for its dtype.
    ordered = sorted(entries.items(), key=lambda item: -item[1].dtype.itemsize)
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for key, entry in ordered:
        start, end = end, end + entry.nbytes
        header[key] = {
            "dtype": _DTYPE_CODES[entry.dtype],
            "shape": list(entry.shape),
            "data_offsets": [start, end],
        }
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    yield len(text).to_bytes(8, "little") + text

    for _, entry in ordered:
        for part in entry.parts():
            for chunk in part.detach().reshape(-1).split(_CHUNK_ELEMENTS):
                data = chunk.to("cpu", entry.dtype).contiguous().view(torch.uint8).numpy().data
                end -= len(data)
                yield data
    assert end == 0, "the parts do not add up to their shapes"
