"""A copy of a checkpoint's contents in host memory, which is written while training goes on."""

import copy
import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from launcher.base.memory import is_out_of_memory
from launcher.checkpoints.snapshot import Contents, PendingFile
from launcher.checkpoints.tensorfile import Entry


class Staging:
    """Keeps its memory from one save to the next: getting it takes longer than filling it."""

    def __init__(self, pin: bool) -> None:
        self._pin = pin
        self._buffers: dict[str, Tensor] = {}

    def reserve(self, contents: Contents, most_bytes: float) -> bool:
        """Get the memory that is still lacking, unless that is more than `most_bytes`."""
        missing = {
            key: e for key, e in contents.entries.items() if not self._has_buffer_for(key, e)
        }
        # torch rounds pinned memory up to a power of two.
        sizes = [
            1 << (e.nbytes - 1).bit_length() if self._pin else e.nbytes for e in missing.values()
        ]
        if sizes and sum(sizes) > most_bytes:
            return False
        try:
            for key, entry in missing.items():
                self._buffers[key] = self._allocate(entry)
        except Exception as error:
            if is_out_of_memory(error):
                return False
            raise
        return True

    def release(self) -> None:
        self._buffers.clear()

    def copy(self, contents: Contents) -> Contents:
        """The same contents, out of the training's reach. They are valid until the next copy."""
        live, frozen, values = contents
        return Contents(self._stage_file(live), self._stage_file(frozen), copy.deepcopy(values))

    def _allocate(self, entry: Entry) -> Tensor:
        if self._pin or not entry.nbytes:
            return torch.empty(math.prod(entry.shape), dtype=entry.dtype, pin_memory=self._pin)
        # NumPy asks Linux for huge pages, which spares the first copy most of its page faults.
        return torch.from_numpy(np.empty(entry.nbytes, np.uint8)).view(entry.dtype)

    def _has_buffer_for(self, key: str, entry: Entry) -> bool:
        held = self._buffers.get(key)
        return held is not None and (held.dtype, held.nbytes) == (entry.dtype, entry.nbytes)

    def _stage_file(self, pending: PendingFile) -> PendingFile:
        return replace(
            pending, entries={k: self._stage_entry(k, e) for k, e in pending.entries.items()}
        )

    def _stage_entry(self, key: str, entry: Entry) -> Entry:
        buffer, (values,) = self._buffers[key], entry.parts()
        buffer.copy_(values)
        return entry._replace(parts=lambda: [buffer])
