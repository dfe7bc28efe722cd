"""Writes that survive a crash, and locks that end with their process."""

import errno
import fcntl
import json
import math
import os
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """Open a file that takes the place of `path` once it is whole and on disk."""
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.tmp")
    try:
        with draft.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode(errors="backslashreplace"))


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2) + "\n")


def wait_for(path: Path, patience: float = math.inf) -> str:
    """The text of a file that another process is about to write atomically."""
    deadline, pause = time.monotonic() + patience, 0.002
    # Listing the folder makes NFS look again, where it would remember a failed open.
    while not (path.parent.is_dir() and path in path.parent.iterdir()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"{path} did not appear")
        time.sleep(pause := min(0.2, pause * 1.2))
    return path.read_text()


def sync_folder(path: Path) -> None:
    """Put a folder's list of names on disk, which syncing its files does not."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # some network file systems cannot
            raise
    finally:
        os.close(descriptor)


@contextmanager
def locked(path: Path, patience: float) -> Iterator[bool]:
    """Hold a lock on `path`, or raise `TimeoutError`. Gives False where locks do not exist.

    POSIX locks work between NFS clients and, unlike `flock`, do not pass to forked children,
    so a stray loader worker cannot keep a dead run's folder locked.
    """
    deadline = time.monotonic() + patience
    with path.open("a") as file:
        while (taken := _try_lock(file, fcntl.LOCK_EX)) is False:
            if time.monotonic() > deadline:
                raise TimeoutError(f"{path} is locked by another process")
            time.sleep(0.005)
        yield taken is not None


def is_locked(path: Path) -> bool | None:
    """Whether another process holds the lock; None where locks do not exist."""
    try:
        with path.open() as file:
            taken = _try_lock(file, fcntl.LOCK_SH)
    except FileNotFoundError:
        return False
    return None if taken is None else not taken


def _try_lock(file: IO[str], kind: int) -> bool | None:
    try:
        fcntl.lockf(file, kind | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return False
    except OSError as error:
        if error.errno in _NO_LOCKS:
            return None
        raise
    return True
