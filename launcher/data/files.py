"""The files that a recipe's data comes from, by whose contents a resume knows them."""

import bisect
import builtins
import glob
import hashlib
import io
import itertools
import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

from launcher.cache import cache_root

_MOST_FILES = 2_000
_WHOLE_BYTES = 16 << 30  # of one key's files. Past it, evenly spaced blocks are compared.
_BLOCK_BYTES = 1 << 20
_TOKEN_BLOCKS, _TOKEN_BLOCK_BYTES = 1024, 1 << 16  # that are compared of one key's token files
_OUTPUT_KEY = re.compile(r"(^|_)(out|output|log|save|results?|export|cache)(_|$)")
_NOT_DATA = (".py", ".pyc", ".so", ".lock")

Files = dict[str, list[Path]]
"""By the config key that names them, or by the path under which one was opened."""


_token_files: set[Path] = set()


def note_token_files(paths: Iterable[Path]) -> None:
    """These may hold terabytes, so a start reads the same few megabytes however large they are."""
    _token_files.update(path.absolute() for path in paths)


def named_files(key: str, value: Any) -> Files:
    """The files and the globs in a config node, apart from those whose key says they are output."""
    if isinstance(value, Mapping):
        inputs = ((name, each) for name, each in value.items() if not _OUTPUT_KEY.search(str(name)))
        return {
            k: v for name, each in inputs for k, v in named_files(f"{key}.{name}", each).items()
        }
    names = value if isinstance(value, list) else [value]
    files = [file for name in names if isinstance(name, str) for file in _matching(name)]
    return {key: files} if files else {}


def _matching(name: str) -> list[Path]:
    name = os.path.expanduser(name)  # noqa: PTH111 (it may be any text)
    is_pattern = glob.has_magic(name) and ("/" in name or bool(Path(name).suffix))
    found = sorted(glob.glob(name, recursive=True)) if is_pattern else []  # noqa: PTH207
    return [Path(each) for each in found or [name] if os.path.isfile(each)]  # noqa: PTH113


@contextmanager
def recording_reads() -> Iterator[Files]:
    """Gives a dictionary that afterwards has the data files which Python has opened to read."""
    files: Files = {}
    opened: dict[str, bool] = {}  # whether each was only read
    real_open = io.open
    _token_files.clear()

    def noting_open(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if isinstance(file, str | Path) and len(opened) < _MOST_FILES:
            opened[str(file)] = opened.get(str(file), True) and not set(mode) & set("wax+")
        return real_open(file, mode, *args, **kwargs)

    with patch.object(builtins, "open", noting_open), patch.object(io, "open", noting_open):
        yield files
    read = {name: Path(name) for name in opened if opened[name] and _is_data(Path(name))}
    files |= {name: [path] for name, path in read.items() if path.absolute() not in _token_files}
    if _token_files:
        files["a file of TokenShards"] = sorted(_token_files)


def _is_data(path: Path) -> bool:
    """Libraries keep their own files in the environment, in the system or in hidden folders."""
    whole, here = path.absolute(), Path.cwd()
    foreign = (sys.prefix, sys.base_prefix, "/proc", "/sys", "/etc", "/usr", cache_root())
    parts = (whole.relative_to(here) if whole.is_relative_to(here) else whole).parts
    is_hidden = any(part.startswith(".") and part != ".." for part in parts)
    is_foreign = is_hidden or any(whole.is_relative_to(str(folder)) for folder in foreign)
    return path.is_file() and path.suffix not in _NOT_DATA and not is_foreign


def digest_of(paths: list[Path]) -> str:
    if paths and all(path.absolute() in _token_files for path in paths):
        return _sampled_digest(paths)
    sizes, digest = [path.stat().st_size for path in paths], hashlib.sha256()
    stride = _BLOCK_BYTES * (1 + sum(sizes) // _WHOLE_BYTES)
    for path, size in zip(paths, sizes, strict=True):
        digest.update(b"%d\n" % size)
        with path.open("rb") as file:
            for start in range(0, size, stride):
                digest.update(os.pread(file.fileno(), _BLOCK_BYTES, start))
    return digest.hexdigest()


def _sampled_digest(paths: list[Path]) -> str:
    """Of all the files' sizes, and of evenly spaced blocks. Small files are covered whole."""
    sizes = [path.stat().st_size for path in paths]
    digest = hashlib.sha256(repr(sizes).encode())
    starts = [0, *itertools.accumulate(-(-size // _TOKEN_BLOCK_BYTES) for size in sizes)]
    for block in range(0, starts[-1], -(-starts[-1] // _TOKEN_BLOCKS) or 1):
        number = bisect.bisect_right(starts, block) - 1
        with paths[number].open("rb", buffering=0) as file:
            offset = (block - starts[number]) * _TOKEN_BLOCK_BYTES
            digest.update(os.pread(file.fileno(), _TOKEN_BLOCK_BYTES, offset))
    return digest.hexdigest()
