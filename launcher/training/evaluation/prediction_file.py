"""The file that `predict` writes: a row for each sample, as JSON Lines or Parquet."""

import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from launcher.base.errors import Failure
from launcher.base.files import replacing
from launcher.base.nested import tensors_in
from launcher.training.evaluation.inference import Prediction
from launcher.training.evaluation.predictions import by_sample

_MOST_SAMPLES, _MOST_ELEMENTS = 4096, 1 << 20  # that are held before they are written


@contextmanager
def writing_predictions(path: Path) -> Iterator["PredictionFile"]:
    """The file gets its name only once it is whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as file:
        rows = (_ParquetFile if path.suffix == ".parquet" else _JsonLinesFile)(file)
        try:
            yield rows
        finally:
            rows.close()


class PredictionFile:
    """Takes the micro-batches' predictions in order, and writes them a few thousand at a time.

    A row has the name of its `set` if there are several, its `index` in that, and then the columns
    of a prediction that has named parts, or else the column `prediction`.
    """

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._set, self._index = file, "", 0
        self._held: list[Prediction] = []
        self._samples = self._elements = 0
        # A set's first is joined with each later chunk, which must then be of the same form.
        self._first: list[Prediction] = []

    def add(self, name: str, predictions: list[Prediction]) -> None:
        if name != self._set:
            self.flush()
            self._set, self._index, self._first = name, 0, []
        self._held += predictions
        self._samples += sum(each.samples for each in predictions)
        self._elements += sum(t.numel() for each in predictions for t in tensors_in(each.value))
        if self._samples >= _MOST_SAMPLES or self._elements >= _MOST_ELEMENTS:
            self.flush()

    def flush(self) -> None:
        if not self._held:
            return
        parts = [*self._first, *self._held]
        values = by_sample([each.value for each in parts], [each.samples for each in parts])
        named, rows = {"set": self._set} if self._set else {}, []
        for index, value in enumerate(values[-self._samples :], self._index):
            columns = value if isinstance(value, dict) else {"prediction": value}
            rows.append({**named, "index": index, **columns})
        self._write(rows)
        self._index += len(rows)
        self._first, self._held, self._samples, self._elements = parts[:1], [], 0, 0

    def _write(self, rows: list[dict[str, Any]]) -> None:
        raise NotImplementedError

    def close(self) -> None: ...


class _JsonLinesFile(PredictionFile):
    def _write(self, rows: list[dict[str, Any]]) -> None:
        try:
            lines = [json.dumps(_finite(row), ensure_ascii=False) for row in rows]
        except TypeError as error:
            raise _unwritable(error, "Give tensors, numbers and text.") from None
        self._file.write("".join(f"{line}\n" for line in lines).encode(errors="backslashreplace"))


class _ParquetFile(PredictionFile):
    """The first rows decide the columns and their types."""

    _writer: Any = None

    def _write(self, rows: list[dict[str, Any]]) -> None:
        import pyarrow
        from pyarrow import parquet

        names = dict.fromkeys(name for row in rows for name in row)
        try:
            table = pyarrow.table({name: [row.get(name) for row in rows] for name in names})
            self._writer = self._writer or parquet.ParquetWriter(self._file, table.schema)
            self._writer.write_table(table.cast(self._writer.schema))
        except (pyarrow.ArrowException, ValueError) as error:
            fix = (
                "Give each column one type, as in a dictionary of tensors, or write a .jsonl file."
            )
            raise _unwritable(error, fix) from None

    def close(self) -> None:
        if self._writer:
            self._writer.close()


def _finite(value: Any) -> Any:
    """JSON has no NaN and no infinity, so those become null."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _unwritable(error: Exception, fix: str) -> Failure:
    return Failure(f"a prediction cannot be written: {error}.\n{fix}")
