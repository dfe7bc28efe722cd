"""Make stdout and stderr best-effort, so that a failed print cannot end a run."""

import io
import os
import sys
from typing import Any


class _BestEffortFile(io.FileIO):
    """Drops what cannot be written: to a closed terminal, a broken pipe or a full disk."""

    def write(self, data: Any) -> int:
        try:
            written = super().write(data)
        except OSError:
            written = None
        return len(data) if written is None else written


def ignore_write_errors() -> None:
    """From now on, printing in this process never raises."""
    for name, descriptor in (("stdout", 1), ("stderr", 2)):
        old = getattr(sys, name)
        if old is None:  # it was closed before Python started
            descriptor = os.open(os.devnull, os.O_WRONLY)
        raw = io.BufferedWriter(_BestEffortFile(descriptor, "w", closefd=False))
        encoding = getattr(old, "encoding", "utf-8")
        setattr(sys, name, io.TextIOWrapper(raw, encoding, "backslashreplace", line_buffering=True))
