"""Find the files or data sets that a config key gives, and read their records or text.

Hugging Face's `datasets` reads Parquet and the hub. JSON and CSV go through Python's own parsers,
since `datasets` infers types from the text: it makes a time of "2024-01-01".
"""

import glob
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from launcher import Refusal
from launcher.plugins import require
from launcher.text import existing_file, read_chunks, read_json_lines

from ..corpus import identity, text_chunks
from .tables import IsHeader, begins_as_table, read_table

_JSON, _TABLES = (".jsonl", ".ndjson", ".json"), (".csv", ".tsv")
_UNREAD = (".xlsx", ".xls", ".ods", ".zip", ".tar", ".tgz", ".bz2", ".xz", ".zst", ".arrow")
_TOKENS = (".npy", ".bin")
_ENDINGS = (*_JSON, *_TABLES, *_UNREAD, *_TOKENS, ".parquet", ".gz", ".txt", ".md")
_JSON_START = re.compile(r'\s*\[?\s*\{\s*"[^"\n]*"\s*:')


class Record(NamedTuple):
    """One example as it was saved."""

    where: str  # such as "pairs.csv, row 3"
    columns: dict[str, Any]


class PlainText(NamedTuple):
    """A whole file of running text."""

    chunks: Iterator[str]


class Data:
    """What a config key names: files or globs, a saved data set, or one on the hub.

    None stands for the documentation that ships inside Python.
    """

    def __init__(
        self, key: str, given: str | Path | Sequence[str] | None, subset: str | None, split: str
    ) -> None:
        self._key, self._subset, self.split = key, subset, split
        names = [given] if isinstance(given, str | Path) else given or []
        self.revisions: Mapping[str, str] = {}  # of the data sets on the hub
        self._places = [place for name in names for place in _places(key, str(name))]
        self.name = ", ".join(map(str, names)) or "the default text"

    @property
    def has_splits(self) -> bool:
        return any(isinstance(place, str) or place.is_dir() for place in self._places)

    def check_parts(self) -> None:
        if (self._subset or self.split != "train") and not self.has_splits:
            raise Refusal(
                "recipe.subset and recipe.split choose a part of a data set, and recipe.data "
                "names files.\nLeave them out."
            )

    def check_apart_from(self, evaluated: "Data") -> None:
        if evaluated.identity == self.identity:
            raise Refusal(
                f"recipe.eval_split={evaluated.split} is the training data.\n"
                "Name another split of a data set, or a file with recipe.eval_data."
            )

    @property
    def token_shards(self) -> list[Path]:
        """Its files, if they hold tokens."""
        found = [p for p in self._places if isinstance(p, Path) and p.suffix.lower() in _TOKENS]
        if 0 < len(found) < len(self._places):
            raise Refusal(
                f"{self._key} has token shards, such as {found[0]}, and also other data.\n"
                "Name only the shards, or give each kind an entry of recipe.sources."
            )
        return found

    @property
    def identity(self) -> list[object]:
        """What the records depend on, for the cache."""
        found = [] if self._places else [identity(None)]
        for place in self._places:
            if isinstance(place, str):
                found += [place, self._subset, self.split, self.revisions.get(place)]
            elif place.is_dir():
                has_splits = (place / "dataset_dict.json").exists()
                found += [has_splits and self.split, *sorted(place.rglob("*.arrow"))]
            else:
                found.append(place)
        return found

    def by_file(self, is_header: IsHeader) -> Iterator[Iterable[Record | PlainText]]:
        """The records or the text of each file or data set in turn."""
        if not self._places:
            yield [PlainText(text_chunks(None))]
        for place in self._places:
            is_file = isinstance(place, Path) and not place.is_dir()
            yield _read(Path(place), is_header) if is_file else _rows(place, self._data_set(place))

    def _data_set(self, place: str | Path) -> Iterator[dict[str, Any]]:
        datasets = _datasets(place)
        try:
            if isinstance(place, str):
                revision = self.revisions.get(place)
                loaded = datasets.load_dataset(
                    place, self._subset, split=self.split, revision=revision
                )
            elif isinstance(loaded := datasets.load_from_disk(str(place)), dict):
                loaded = loaded[self.split]
        except Exception as error:  # the hub's client has no common class for its errors
            raise Refusal(
                f"{self._key}={place} is no file, and its split {self.split} could not be loaded "
                f"as a data set: {_cause(error)}\nCheck the name, recipe.subset and the split. For "
                "nodes without a network, first run `python -m launcher prepare`."
            ) from None
        yield from map(_without_nulls, loaded)


def _places(key: str, name: str) -> list[str | Path]:
    """Paths, or a name on the hub."""
    path = Path(name).expanduser()
    if path.is_dir():
        if (path / "state.json").exists() or (path / "dataset_dict.json").exists():
            return [path]
        raise Refusal(
            f"{key}={name} is a folder that save_to_disk did not write.\n"
            f"Give its files, as in \"{key}='{path / '*.jsonl'}'\"."
        )
    if not path.exists() and glob.has_magic(name):
        found = glob.glob(str(path), recursive=True)  # noqa: PTH207 (it may be absolute)
        if files := sorted(file for file in map(Path, found) if file.is_file()):
            return [*files]
        raise Refusal(f"{key}={name} matches no file.\nIt was sought from {Path.cwd()}.")
    return [name if is_on_hub(name) else existing_file(key, name)]


def is_on_hub(name: str) -> bool:
    is_named = (
        re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) and Path(name).suffix.lower() not in _ENDINGS
    )
    return bool(is_named) and not Path(name).parent.is_dir()


def _read(path: Path, is_header: IsHeader) -> Iterable[Record | PlainText]:
    """The name gives the format. Records under a name for running text are refused, not learnt."""
    kind = Path(path.name.lower().removesuffix(".gz")).suffix
    if kind in _UNREAD:
        raise Refusal(
            f"{path} is a {kind} file, which is not read.\n"
            "Save it as JSON Lines, CSV or Parquet. It may be compressed with gzip."
        )
    if kind == ".parquet" and path.suffix.lower() == ".gz":
        raise Refusal(f"{path}: Parquet compresses itself.\nUnpack it, or just drop the .gz.")
    if kind == ".parquet":
        return _rows(path, _parquet(path))
    if kind in _TABLES:
        return (Record(f"{path}, row {number}", row) for number, row in read_table(path, is_header))
    if kind in _JSON:
        return _json(path)
    start = next(read_chunks(path), "")
    if ending := ".jsonl" if _JSON_START.match(start) else begins_as_table(start, is_header):
        what = "JSON records" if ending == ".jsonl" else "the column names of a table"
        raise Refusal(
            f"{path} begins with {what}, and would be learnt as running text.\n"
            f"Rename it so that it ends in {ending}."
        )
    return [PlainText(read_chunks(path))]


def _json(path: Path) -> Iterable[Record]:
    """An array or JSON Lines. `Dataset.to_json` and others write the latter to .json files too."""
    start = next(read_chunks(path), "")
    if start.lstrip().partition("\n")[0].strip() == "{" or re.match(r"\s*\[.*\]\s*\n\s*\[", start):
        raise Refusal(
            f"{path} is neither an array of objects nor one object on each line.\n"
            'Save only its records, each as an object such as {"messages": [...]}.'
        )
    if start.lstrip().startswith("["):
        return _array(path)
    return (Record(f"{path}, line {line}", columns) for line, columns in read_json_lines(path))


def _array(path: Path) -> Iterator[Record]:
    try:
        items = json.loads("".join(read_chunks(path)))
    except json.JSONDecodeError as error:
        raise Refusal(
            f"{path}, line {error.lineno}: it is not JSON ({error.msg} at column {error.colno}).\n"
            "Write one array of objects, or one object on each line."
        ) from None
    for number, item in enumerate(items, start=1):
        if not isinstance(item, dict):
            raise Refusal(
                f"{path}, item {number}: it is not a JSON object.\n"
                'Write objects such as {"text": "..."} or {"messages": [...]}.'
            )
        yield Record(f"{path}, item {number}", item)


def _parquet(path: Path) -> Iterator[dict[str, Any]]:
    files = glob.escape(str(path.absolute()))
    rows = _datasets(path).load_dataset("parquet", data_files=files, split="train", streaming=True)
    yield from map(_without_nulls, rows)


def _rows(place: str | Path, rows: Iterator[dict[str, Any]]) -> Iterator[Record]:
    try:
        for number, row in enumerate(rows, start=1):
            if row:
                yield Record(f"{place}, row {number}", row)
    except (ValueError, OSError) as error:  # Arrow's errors are these
        raise Refusal(f"{place} cannot be read: {_cause(error)}\nSave or copy it again.") from None


def _without_nulls(value: Any) -> Any:
    """Arrow gives every object the keys of all the others, as it would the arguments of a tool."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _datasets(place: str | Path) -> Any:
    require(f"reading {place}", "datasets", ">=3.2")
    import datasets

    datasets.logging.set_verbosity(datasets.logging.CRITICAL)  # it logs each error that it raises
    return datasets


def _cause(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
