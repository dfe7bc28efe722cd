"""Atomic writes that survive a crash, and file locks that are released when a process dies."""

import errno
import fcntl
import json
import math
import os
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from pathlib import Path
from typing import IO, Any

_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)
_LOCAL_LOCKS = {"localflock", "nolock", "local_lock=all", "local_lock=posix"}  # Lustre's, NFS's
_STALE_READS = 20
_held: set[tuple[int, str]] = set()  # by process, since a forked child inherits no lock
_DISK_FIXES = {
    **dict.fromkeys(
        (errno.ENOSPC, errno.EDQUOT, errno.EFBIG),
        "Make room and try again. The checkpoints that a run already has are whole.",
    ),
    **dict.fromkeys(
        (errno.EROFS, errno.EACCES),
        "Get access to that folder, or copy it to where you can write and use the copy.",
    ),
}


@contextmanager
def replacing(path: Path, mode: int = 0o666) -> Iterator[IO[bytes]]:
    """Open a temporary file, which atomically replaces `path` once it is written and synced."""
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.tmp")
    try:
        with open(draft, "wb", opener=partial(os.open, mode=mode)) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        error.filename, error.filename2 = str(path), None  # a failed write names no file by itself
        raise
    finally:
        with suppress(OSError):
            draft.unlink()


def read_bytes(path: Path) -> bytes:
    """Read a file, retrying on ESTALE, which NFS raises if the file is replaced meanwhile."""
    for _ in range(_STALE_READS):
        try:
            return path.read_bytes()
        except OSError as error:
            if error.errno != errno.ESTALE:
                raise
            time.sleep(0.05)
    return path.read_bytes()


def describe_disk_error(error: BaseException, folder: Path | None = None) -> str | None:
    """The cause and the fix, if an error is that of a disk that cannot be written to.

    A lack of permission counts only for files inside `folder`, if that is given.
    """
    if not isinstance(error, OSError) or error.errno not in _DISK_FIXES:
        return None
    name = error.filename or folder or "a file"
    if error.errno == errno.EACCES and folder and not Path(str(name)).is_relative_to(folder):
        return None
    return f"{name}: {error.strerror}.\n{_DISK_FIXES[error.errno]}"


def write_bytes(path: Path, contents: bytes) -> None:
    with replacing(path) as file:
        file.write(contents)


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode(errors="backslashreplace"))


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2) + "\n")


def write_private_json(path: Path, value: Any) -> None:
    """Write JSON that only its owner can read, from the moment that the file exists."""
    with replacing(path, mode=0o600) as file:
        file.write(json.dumps(value, indent=2).encode() + b"\n")


def wait_for(path: Path, patience: float = math.inf) -> str:
    """Wait `patience` seconds for a file that another process writes atomically, and read it."""
    deadline, pause = time.monotonic() + patience, 0.002
    # NFS caches a failed open. Listing the folder refreshes that cache.
    while not (path.parent.is_dir() and path in path.parent.iterdir()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"{path} did not appear")
        time.sleep(pause := min(0.2, pause * 1.2))
    return read_bytes(path).decode()


def sync_folder(path: Path) -> None:
    """Flush a folder's entries to disk, which syncing its files does not."""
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
        _held.add(own := _identity(path))
        try:
            yield taken is not None and _has_shared_locks(path.parent)
        finally:
            _held.discard(own)


def _identity(path: Path) -> tuple[int, str]:
    return os.getpid(), os.path.realpath(path)


def is_locked(path: Path) -> bool | None:
    """Whether any process holds the lock; None where locks do not exist."""
    if _held and _identity(path) in _held:  # closing the file again would release it
        return True
    try:
        with path.open() as file:
            taken = _try_lock(file, fcntl.LOCK_SH)
    except FileNotFoundError:
        return False
    return None if taken is None or (taken and not _has_shared_locks(path.parent)) else not taken


def _has_shared_locks(folder: Path) -> bool:
    """False on a network file system that is mounted so that a lock holds on one node only."""
    around = [mount for mount in _mounts() if folder.resolve().is_relative_to(mount)]
    return not around or _LOCAL_LOCKS.isdisjoint(_mounts()[max(around, key=len)].split(","))


@cache
def _mounts() -> dict[str, str]:
    """The options of each mount point."""
    with suppress(OSError):
        rows = map(str.split, Path("/proc/self/mounts").read_text(errors="replace").splitlines())
        return {row[1].replace("\\040", " "): row[3] for row in rows}
    return {}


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
