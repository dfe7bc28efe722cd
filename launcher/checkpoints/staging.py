"""Copy a checkpoint to host memory, so that it can be written while training continues."""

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
    """The host buffers for `Checkpointer`'s asynchronous saves.

    They are kept from one save to the next, because allocating them takes longer than filling them.
    """

    def __init__(self, pin: bool) -> None:
        self._pin = pin
        self._buffers: dict[str, Tensor] = {}

    def reserve(self, contents: Contents, most_bytes: float) -> bool:
        """Allocate the missing buffers. Return False if they exceed `most_bytes` or do not fit."""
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
        """Return a copy that training cannot change. It is valid until the next call."""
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
