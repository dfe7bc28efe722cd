"""Read a file of a run's or a sweep's folder, with an error that says how to repair damage."""

from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from launcher.base.errors import Refusal
from launcher.base.files import read_bytes

T = TypeVar("T")


class DamagedFile(Refusal):
    """A file in a run's or a sweep's folder is missing, empty or not what the launcher wrote."""


def read_stored(path: Path, parse: Callable[[bytes], T], fix: str) -> T:
    """Read and parse a file. A failure raises `DamagedFile`, with `fix` as the advice."""
    try:
        contents = read_bytes(path)
    except FileNotFoundError:
        raise DamagedFile(f"{path} is missing.\n{fix}") from None
    except OSError as error:
        raise DamagedFile(f"{path} cannot be read: {error.strerror}.\n{fix}") from None
    if not contents.strip(b"\0 \n"):  # some file systems leave zeros after a crash
        raise DamagedFile(f"{path} is empty.\n{fix}")
    try:
        return parse(contents)
    except Refusal:
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {error}".partition("\n")[0]
        raise DamagedFile(f"{path} is damaged ({cause}).\n{fix}") from None
