"""Read and append to metrics.jsonl, which has one JSON object per line, in order of step."""

import json
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

Row = dict[str, Any]


def finite_or_none(row: Row) -> Row:
    return {
        name: None if isinstance(value, float) and not math.isfinite(value) else value
        for name, value in row.items()
    }


def read_rows(path: Path) -> Iterator[Row]:
    if path.exists():
        with path.open("rb") as file:
            yield from filter(None, map(_parse, file))


def _parse(line: bytes) -> Row | None:
    """None for a line that a crash left unfinished."""
    try:
        row = json.loads(line)
    except ValueError:
        return None
    return row if line.endswith(b"\n") and isinstance(row, dict) and "step" in row else None


class MetricsFile:
    """metrics.jsonl, open for appending. On a resume it is truncated to the checkpoint's step."""

    def __init__(self, path: Path, step: int) -> None:
        """Open the file to continue after `step`. Drop later rows, as those steps will rerun."""
        self._file = path.open("ab+")
        self._last: Row = {}  # the rows of the last step in the file, merged
        keep = 0
        for end, line in _backwards(self._file):
            if (row := _parse(line)) and row["step"] <= step:
                if row["step"] < self._last.get("step", 0):
                    break
                keep, self._last = keep or end, row | self._last
        self._step = step
        self._file.truncate(keep)

    @property
    def of_step(self) -> Row:
        """The rows that the step to continue after had before any `append`, merged."""
        return self._last if self._last.get("step") == self._step else {}

    def append(self, row: Row) -> None:
        self._file.write(json.dumps(row).encode() + b"\n")
        self._file.flush()

    def catch_up(self, rows: list[Row]) -> None:
        """Append those of a checkpoint's rows that a full disk or a lost rank has kept from it."""
        for row in rows:
            last_step = self._last.get("step", -1)
            if row["step"] > last_step:
                self._last = {}
            if row["step"] >= last_step and row.keys() - self._last.keys():
                self.append(row)
                self._last |= row

    def sync(self) -> None:
        os.fsync(self._file.fileno())

    def close(self) -> None:
        self._file.close()


def _backwards(file: IO[bytes], block: int = 1 << 16) -> Iterator[tuple[int, bytes]]:
    """Each line from the last to the first, with the offset at which it ends."""
    position = end = file.seek(0, os.SEEK_END)
    partial = b""
    while position:
        size = min(block, position)
        position = file.seek(position - size)
        lines = (file.read(size) + partial).splitlines(keepends=True)
        partial = lines.pop(0) if position else b""
        for line in reversed(lines):
            yield end, line
            end -= len(line)
