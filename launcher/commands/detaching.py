"""Run a search in a process that outlives the terminal, and follow its output."""

import os
import sys
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from launcher.base.errors import Exit, Failure
from launcher.records.search import cancel_mark, read_search
from launcher.reports.display import command_for, shown_path

_LOGS = ("search.log", "search-errors.log")  # its standard output and its standard error
_POLL_SECONDS = 0.1


def detach(folder: Path, work: Callable[[Callable[[], None]], object]) -> None:
    """Call `work` in a daemon. This returns once `work` has called its argument, or has ended."""
    sys.stdout.flush()
    sys.stderr.flush()
    waiting, ready = os.pipe()
    if not (child := os.fork()):
        os.close(waiting)
        _become_daemon(folder, lambda: work(lambda: os.close(ready)))
    os.close(ready)
    os.waitpid(child, 0)
    os.read(waiting, 1)
    os.close(waiting)


def _become_daemon(folder: Path, work: Callable[[], object]) -> NoReturn:
    try:
        os.setsid()
        if not os.fork():  # so that it is no descendant of the command
            os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
            for descriptor, name in enumerate(_LOGS, start=1):
                flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND
                os.dup2(os.open(folder / name, flags, 0o666), descriptor)
            sys.stdout, sys.stderr = (
                os.fdopen(fd, "w", 1, "utf-8", closefd=False) for fd in (1, 2)
            )
            work()
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(0)


class SearchFollower:
    """Copies what a detached search prints from now on to this command's own streams."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._logs = folder, [folder / name for name in _LOGS]
        self._offsets = [log.stat().st_size if log.exists() else 0 for log in self._logs]

    def follow(self, has_seen_enough: Callable[[], bool] = lambda: False) -> int:
        """Returns the search's exit status, or 0 if it goes on. Ctrl-C ends it."""
        folder = self._folder
        try:
            while (record := read_search(folder)) and record.is_running(folder):
                is_enough = has_seen_enough()
                time.sleep(_POLL_SECONDS)
                self._catch_up()
                if is_enough:
                    print(f"follow it: {command_for('resume', folder)}")
                    return Exit.OK
        except KeyboardInterrupt:
            cancel_mark(folder).touch()
            print(
                f"the search starts no more trials; to continue it: {command_for('resume', folder)}"
            )
            print(f"its submitted jobs go on; to end them: {command_for('cancel', folder)}")
            raise
        self._catch_up()
        record = read_search(folder)  # which it wrote before it let go of its lock
        if not record or record.exit_status is None:
            raise Failure(
                f"the process that ran the search in {shown_path(folder)} has died. Its submitted "
                f"jobs go on.\nContinue it: {command_for('resume', folder)}"
            )
        return record.exit_status

    def _catch_up(self) -> None:
        for number, (log, stream) in enumerate(
            zip(self._logs, (sys.stdout, sys.stderr), strict=True)
        ):
            if log.exists():
                with log.open("rb") as file:
                    file.seek(self._offsets[number])
                    stream.flush()
                    stream.buffer.write(file.read())
                    stream.buffer.flush()
                    self._offsets[number] = file.tell()
