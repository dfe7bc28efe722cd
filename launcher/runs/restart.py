"""The files by which ranks ask the process that started them for a restart, or forbid one."""

from contextlib import suppress
from typing import Literal

from launcher.runs.folder import RunFolder


class Restart(Exception):
    """Raised when this rank is out of memory, to restart all ranks with a smaller micro-batch."""


def ask(run: RunFolder, attempt: str, what: Literal["restart", "stop"]) -> None:
    """Ask the ranks' parent to restart or stop them, through a file that outlives this rank."""
    with suppress(OSError):
        (run.private / f"{what}-{attempt}").touch()


def is_asked(run: RunFolder, attempt: str, what: Literal["restart", "stop"]) -> bool:
    """Whether a rank of this attempt, on any node, has called `ask` with `what`."""
    # List the folder, since NFS caches a failed lookup of the file itself.
    return run.private.is_dir() and run.private / f"{what}-{attempt}" in run.private.iterdir()
