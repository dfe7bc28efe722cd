"""Read text files in UTF-8, UTF-16 or UTF-32, with any line endings. Recipes may use this too."""

import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from launcher.base import limits
from launcher.base.errors import Refusal, nearest

__all__ = ["existing_file", "read_chunks", "read_json_lines", "read_lines"]

_CHUNK_CHARACTERS = 1 << 20
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")  # a NUL, or a byte that `surrogateescape` has kept


def existing_file(key: str, name: str | Path) -> Path:
    """The path given for the config key `key`. If it is missing, suggest a similar name."""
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
    """A file's text in chunks of bounded size, with every line ending in a line feed.

    A byte-order mark, or the zero bytes of the first characters, tell UTF-16 and UTF-32 from UTF-8.
    Any other encoding is refused. A file whose name ends in .gz is decompressed.
    """
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            encoding, line = json.detect_encoding(file.peek(4)[:4]), 1
            with io.TextIOWrapper(file, encoding, "surrogateescape") as reader:
                while chunk := reader.read(_CHUNK_CHARACTERS):
                    _check_text(path, line, chunk)
                    line += chunk.count("\n")
                    yield chunk
    except UnicodeDecodeError as error:
        raise Refusal(
            f"{path} is not valid {error.encoding} text ({error.reason}).\nSave the file as UTF-8."
        ) from None
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise Refusal(f"{path} is not a whole gzip file ({error}).\nCopy it again.") from None
    except OSError as error:
        raise Refusal(f"{path} cannot be read: {error.strerror}.") from None


def _check_text(path: Path, first_line: int, chunk: str) -> None:
    is_plain = chunk.isascii() and "\0" not in chunk  # far quicker than the search
    if not is_plain and (found := _NOT_TEXT.search(chunk)):
        line, byte = first_line + chunk.count("\n", 0, found.start()), ord(found[0]) & 0xFF
        raise Refusal(
            f"{path}, line {line}: {f'byte {byte:#04x}' if byte else 'a NUL'} is not UTF-8 or "
            "UTF-16 text.\nSave the file as UTF-8; for a Windows file: iconv -f cp1252 -t utf-8"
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
    """Each object of a JSON Lines file, with its line number. Blank lines are skipped."""
    for number, line in read_lines(path):
        # Files that were joined with `cat` have a byte-order mark where each began.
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
    """The whole text of a config file, which must be within the size limit."""
    if path.stat().st_size > limits.CONFIG_BYTES:
        raise Refusal(
            f"{path} is over the limit of {limits.CONFIG_BYTES:,} bytes for a config file.\n"
            "Keep data in a file of its own, and give its path in the config."
        )
    return "".join(read_chunks(path))
