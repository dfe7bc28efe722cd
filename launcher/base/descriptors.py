"""Make forking safe. A child shares its parent's open files and sockets, and lacks its threads."""

import fcntl
import os
import stat
import threading
from contextlib import suppress
from pathlib import Path

_OWN = Path("/proc/self/fd")

Resources = set[tuple[int, ...]]
_baseline: Resources | None = None


def _descriptors() -> dict[int, os.stat_result]:
    found = {}
    for path in list(_OWN.iterdir()) if _OWN.is_dir() else []:
        with suppress(OSError):  # the listing's own descriptor is closed by now
            found[int(path.name)] = os.fstat(int(path.name))
    return found


def _unforkable() -> Resources:
    """The sockets, pipes and threads of this process, which a forked child cannot duplicate."""
    streams = {
        (number, status.st_ino)
        for number, status in _descriptors().items()
        if stat.S_ISSOCK(status.st_mode) or stat.S_ISFIFO(status.st_mode)
    }
    return {*streams, *((thread.ident or 0,) for thread in threading.enumerate())}


def record_baseline() -> None:
    """Record this process's sockets, pipes and threads, before any user code has run."""
    global _baseline
    _baseline = _unforkable()


def has_new_since_baseline() -> bool:
    """Whether a socket, a pipe or a thread has been added since `record_baseline`."""
    return _baseline is not None and not _unforkable() <= _baseline


def unshare_files() -> None:
    """In a forked child: reopen each readable file, so that its offset is no longer shared."""
    for number, status in _descriptors().items():
        flags = fcntl.fcntl(number, fcntl.F_GETFL)
        if stat.S_ISREG(status.st_mode) and flags & os.O_ACCMODE != os.O_WRONLY:
            with suppress(OSError):
                own = os.open(_OWN / str(number), flags)
                os.lseek(own, os.lseek(number, 0, os.SEEK_CUR), os.SEEK_SET)
                os.dup2(own, number, os.get_inheritable(number))
                os.close(own)
