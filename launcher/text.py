"""Read text as people save it: any Unicode encoding, any line ends. Recipes may use this too."""

import codecs
import gzip
import io
import json
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from launcher.base import limits
from launcher.base.errors import Refusal, nearest

__all__ = ["existing_file", "read_chunks", "read_json_lines", "read_lines"]

_CHUNK_BYTES = 1 << 20


def existing_file(key: str, name: str | Path) -> Path:
    """The file that the config key `key` names, or a refusal that suggests a similar name."""
    path = Path(name).expanduser()
    if path.is_file():
        return path
    if path.exists():
        raise Refusal(f"{key}={name} is not a regular file.\nGive the path of one file.")
    neighbours = [item.name for item in path.parent.iterdir()] if path.parent.is_dir() else []
    match = nearest(path.name, neighbours)
    fix = f"Did you mean {path.parent / match}?" if match else f"It was sought from {Path.cwd()}."
    raise Refusal(f"{key}={name}: there is no such file.\n{fix}")


def read_chunks(path: Path) -> Iterator[str]:
    """A file's text in pieces of bounded size, with every line ending in a line feed.

    A file whose name ends in .gz is decompressed.
    """
    try:
        yield from _decoded(path)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise Refusal(f"{path} is not a whole gzip file ({error}).\nCopy it again.") from None
    except OSError as error:
        raise Refusal(f"{path} cannot be read: {error.strerror}.") from None


def _decoded(path: Path) -> Iterator[str]:
    with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
        data = file.read(_CHUNK_BYTES)
        encoding = json.detect_encoding(data)
        decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(), True)
        line = 1
        while True:
            try:
                text = decoder.decode(data, final=not data)
            except UnicodeDecodeError as error:
                line += error.object[: error.start].count(b"\n")
                raise _not_text(path, line, f"byte {error.object[error.start]:#04x}") from None
            if "\0" in text:
                raise _not_text(path, line + text.count("\n", 0, text.index("\0")), "a NUL")
            line += text.count("\n")
            if text:
                yield text
            if not data:
                return
            data = file.read(_CHUNK_BYTES)


def _not_text(path: Path, line: int, what: str) -> Refusal:
    return Refusal(
        f"{path}, line {line}: {what} is not UTF-8 or UTF-16 text.\n"
        "Save the file as UTF-8; for a Windows file: iconv -f cp1252 -t utf-8"
    )


def read_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Each line with its number, counted from 1, and without its ending."""
    number, rest = 0, ""
    for chunk in read_chunks(path):
        *lines, rest = (rest + chunk).split("\n")
        if len(lines[0] if lines else rest) > limits.LINE_CHARACTERS:
            raise Refusal(
                f"{path}, line {number + 1}: it is over the limit of "
                f"{limits.LINE_CHARACTERS:,} characters.\nPut one record on each line."
            )
        yield from enumerate(lines, number + 1)
        number += len(lines)
    if rest:
        yield number + 1, rest


def read_json_lines(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each object of a JSON Lines file, with its line number. Blank lines are passed over."""
    for number, line in read_lines(path):
        # Files that were joined with `cat` have a byte-order mark at each seam.
        if not (line := line.lstrip("\ufeff").strip()):
            continue
        try:
            record = json.loads(line)
        except (ValueError, RecursionError) as error:
            cause = f"{error.msg} at column {error.colno}" if hasattr(error, "colno") else error  # type: ignore[union-attr]
            raise Refusal(
                f"{path}, line {number}: it is not JSON ({cause}).\n"
                "JSON Lines has one whole object on each line."
            ) from None
        if not isinstance(record, dict):
            raise Refusal(
                f"{path}, line {number}: it is not a JSON object.\n"
                'Write one object a line, such as {"text": "..."}.'
            )
        yield number, record


def read_config(path: Path) -> str:
    if path.stat().st_size > limits.CONFIG_BYTES:
        raise Refusal(
            f"{path} is over the limit of {limits.CONFIG_BYTES:,} bytes for a config file.\n"
            "Keep data in a file of its own, and give its path in the config."
        )
    return "".join(read_chunks(path))
