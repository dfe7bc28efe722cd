"""Read any slice of any tensor in a checkpoint, whichever ranks wrote it.

This is what lets a run resume under another strategy or world size.
"""

import math
from collections.abc import Callable, Iterator
from itertools import takewhile
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from launcher.base.errors import Refusal
from launcher.checkpoints.manifest import Manifest
from launcher.checkpoints.pieces import pieces_from
from launcher.distributed.shard import Order, Shard

# Memory-mapped pages count towards this process's memory, so files are closed after this much.
_MAX_MAPPED_BYTES = 32 << 20


class Reader:
    """An open checkpoint, from which resuming, evaluation and export load tensors.

    A tensor's key is `COLLECTION/NAME`, as in `weights/head.bias`. The tensor is stored as flat
    pieces, one for each shard that was saved. `heartbeat` is called after each shard is filled, to
    show the watchdog that the rank is alive.
    """

    def __init__(
        self, folder: Path, manifest: Manifest, heartbeat: Callable[[], None] = lambda: None
    ) -> None:
        self._heartbeat = heartbeat
        self.folder = folder
        self.manifest = manifest
        self.tensors: dict[str, Any] = manifest["tensors"]
        self._files: dict[str, Any] = {}
        self._mapped = 0

    def keys(self, collection: str) -> list[str]:
        return [key for key in self.tensors if key.startswith(f"{collection}/")]

    def shape(self, key: str) -> list[int]:
        return list(self.tensors[key]["shape"])

    def dtype(self, key: str) -> torch.dtype:
        dtype: torch.dtype = getattr(torch, self.tensors[key]["dtype"])
        return dtype

    def parts(self, key: str, start: int = 0, size: int | None = None) -> Iterator[Tensor]:
        """Yield flat chunks that cover `size` elements from `start`; by default, to the end."""
        size = math.prod(self.shape(key)) - start if size is None else size
        if not (order := self._order(key)):
            yield from self._read_stored(key, start, size)
        elif size:
            width = math.prod(self.shape(key)) // (order.rows * order.parts)  # per row and part
            rows, skipped = _rows_around(start, size, width * order.parts)
            starts = ((part * order.rows + rows.start) * width for part in range(order.parts))
            read = [each for at in starts for each in self._read_stored(key, at, len(rows) * width)]
            yield Order(len(rows), order.parts).undo(torch.cat(read))[skipped : skipped + size]

    def fill(self, shard: Shard, key: str) -> None:
        """Copy into `shard` its slice of the tensor called `key`."""
        done = 0
        with shard.writing() as values:
            for part in self._slice_for(shard, key):
                values[done : done + len(part)].copy_(part)
                done += len(part)
        assert done == shard.size, f"{key} lacks elements"
        self._heartbeat()

    def _slice_for(self, shard: Shard, key: str) -> Iterator[Tensor]:
        if (order := shard.order) == self._order(key):
            yield from self._read_stored(key, shard.start, shard.size)
        elif order is None:
            yield from self.parts(key, shard.start, shard.size)
        elif shard.size:  # the shard lies within one of `order.parts`, so read only its own rows
            width = math.prod(self.shape(key)) // (order.rows * order.parts)
            part, start = divmod(shard.start, order.rows * width)
            rows, skipped = _rows_around(start, shard.size, width)
            length = order.parts * width
            read = torch.cat(list(self.parts(key, rows.start * length, len(rows) * length)))
            yield read.view(-1, order.parts, width)[:, part].flatten()[skipped:][: shard.size]

    def _order(self, key: str) -> Order | None:
        """The element order of a tensor that tensor parallelism stored part by part, if any."""
        return Order(*self.tensors[key]["order"]) if "order" in self.tensors[key] else None

    def _read_stored(self, key: str, start: int, size: int) -> Iterator[Tensor]:
        """Like `parts`, but `start` and `size` count elements in their stored order."""
        pieces, end = pieces_from(self.tensors[key], start), start + size
        for piece in takewhile(lambda piece: piece["start"] < end, pieces):
            low, high = max(start, piece["start"]), min(end, piece["start"] + piece["size"])
            if low < high:
                whole = self._tensor(piece["file"], piece.get("key", key)).reshape(-1)
                yield whole[low - piece["start"] : high - piece["start"]]

    def read(self, key: str) -> Tensor:
        tensor = torch.empty(self.shape(key), dtype=self.dtype(key))
        self.fill(Shard.whole(key, tensor), key)
        return tensor

    def state_keys(self, *, to_train_on: bool = False, ema: bool = False) -> dict[str, str]:
        """Map each name in the model's `state_dict` to the checkpoint key that holds its value.

        For a schedule-free optimizer these are the averaged weights, unless `to_train_on` is set.
        With `ema`, or under `train.ema_only`, they are the moving average that `train.ema` keeps.
        """
        is_ema = ema or self.manifest.get("ema_only")
        collections = () if to_train_on else ("ema", "ema_buffers") if is_ema else ("averaged",)
        averaged = [key for collection in collections for key in self.keys(collection)]
        keys = {
            k.partition("/")[2]: k
            for k in (*self.keys("weights"), *self.keys("buffers"), *averaged)
        }
        return keys | {alias: keys[name] for alias, name in self.manifest["aliases"].items()}

    def _tensor(self, file: str, key: str) -> Tensor:
        if self._mapped > _MAX_MAPPED_BYTES:
            self._files, self._mapped = {}, 0
        if file not in self._files:
            self._files[file] = safe_open(self.folder / file, "pt")
        tensor: Tensor = self._files[file].get_tensor(key)
        self._mapped += tensor.nbytes
        return tensor


def _rows_around(start: int, size: int, length: int) -> tuple[range, int]:
    """Return the rows of `length` elements that a slice touches, and its offset in the first."""
    return range(start // length, -(-(start + size) // length)), start % length


def read_plain_file(path: Path, heartbeat: Callable[[], None]) -> Reader:
    """Open one safetensors file of weights, such as model.safetensors, as a checkpoint."""
    try:
        file = safe_open(path, "pt")
    except SafetensorError as error:
        raise Refusal(f"{path} is not a whole safetensors file ({error}).") from None
    tensors = {}
    for name in file.keys():  # noqa: SIM118 (it is not a mapping)
        shape = file.get_slice(name).get_shape()
        piece = {"file": path.name, "key": name, "start": 0, "size": math.prod(shape)}
        dtype = str(file.get_tensor(name).dtype).removeprefix("torch.")
        tensors[f"weights/{name}"] = {"shape": shape, "dtype": dtype, "pieces": [piece]}
    return Reader(path.parent, {"tensors": tensors, "aliases": {}}, heartbeat)
