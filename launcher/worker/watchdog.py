"""End a run in which a rank has stopped making progress, once its finished steps are saved."""

import faulthandler
import json
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from launcher.base.errors import Exit
from launcher.base.files import write_json
from launcher.distributed.place import Place
from launcher.runs.folder import RunFolder

_POLL_SECONDS = 0.5
_GRACE_SECONDS = (
    2.0  # for the other ranks, which stalled at the same time, to write their stacks too
)
_SAVE_SECONDS = 60.0  # with a stalled rank that is saving its finished steps
_FINISH_SECONDS = 10.0  # that `prepare` or `export` has once a stop is asked for
_QUIET_SECONDS = 2.0  # seconds without a heartbeat, after which a rank says what it waits in

MISMATCH_ADVICE = (
    "Look for code that runs on only some ranks, or a different number of times: a collective in "
    "the recipe or in a metric library or, where weights are sharded, a path through the model "
    "that depends on the batch."
)


def is_stall(error: str) -> bool:
    """Whether an error is one of those that the ranks' stacks explain."""
    return error.startswith("a rank made no progress") or MISMATCH_ADVICE in error


def timeout_message(timeout: float | None) -> str:
    return (
        f"a rank made no progress for train.timeout={timeout} seconds; each rank's stack is in "
        "its log.\nIf a step can really take that long, raise train.timeout."
    )


class Watchdog:
    """A thread that ends the rank unless `heartbeat` is called at least every `timeout` seconds.

    It does so much sooner if this rank and the next wait in collectives that can never meet.
    """

    def __init__(self, run: RunFolder, place: Place, timeout: float | None) -> None:
        self._run = run
        self._place = place
        self._last_heartbeat = time.monotonic()
        self._published: dict[str, str] = {}  # the collectives that this rank has said it waits in
        self._timeout = timeout
        self._deadline: float | None = None
        self._stop_asked: Callable[[], bool] = lambda: False  # in code that never looks itself
        self._asked_at: float | None = None
        self.before_exit: Callable[[], object] | None = None  # called before a stalled rank ends

    def heartbeat(self) -> None:
        self._last_heartbeat = time.monotonic()
        if self._timeout:
            self._deadline = time.monotonic() + self._timeout

    @contextmanager
    def paused(self) -> Iterator[None]:
        self._deadline = None
        yield
        self.heartbeat()

    @contextmanager
    def interruptible(self, stop_asked: Callable[[], bool]) -> Iterator[None]:
        """For a recipe's own long work, which a resume repeats: a stop ends it after a while."""
        self._stop_asked = stop_asked
        try:
            yield
        finally:
            self._stop_asked, self._asked_at = lambda: False, None

    @contextmanager
    def watching(self) -> Iterator[None]:
        done = threading.Event()
        thread = threading.Thread(target=self._watch, args=(done,), daemon=True)
        self.heartbeat()
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()
            faulthandler.cancel_dump_traceback_later()

    def _watch(self, done: threading.Event) -> None:
        while not done.is_set():
            deadline = self._deadline
            if deadline is None:
                faulthandler.cancel_dump_traceback_later()
            elif (left := deadline - time.monotonic()) > 0:
                # If the rank freezes holding the interpreter's lock, this thread stops with it.
                # faulthandler's timer needs no lock, and fires unless it is put off here.
                faulthandler.dump_traceback_later(
                    left + 3 * _POLL_SECONDS, exit=True, file=sys.stderr
                )
            else:
                self._end(timeout_message(self._timeout))
            if mismatch := self._find_mismatch():
                self._end(mismatch)
            if self._stop_asked():
                self._stop_if_overdue()
            done.wait(_POLL_SECONDS)
        self._status_file(self._place.rank).unlink(missing_ok=True)

    def _find_mismatch(self) -> str | None:
        """Compare pending collectives with the next rank, through files, since both are stuck."""
        rank, size = self._place.rank, self._place.size
        is_quiet = time.monotonic() > self._last_heartbeat + _QUIET_SECONDS
        if size == 1 or not is_quiet or "launcher.distributed.torch_internals" not in sys.modules:
            return None
        from launcher.distributed.torch_internals import unfinished_collectives

        with suppress(OSError, ValueError):
            if (local := unfinished_collectives()) and local != self._published:
                write_json(self._status_file(rank), local)
                self._published = local
            other = (rank + 1) % size
            remote = json.loads(self._status_file(other).read_bytes()) if local else {}
            for key in local.keys() & remote.keys():
                if local[key] != remote[key]:
                    return (
                        f"the ranks' collectives do not match: rank {rank} waits in {local[key]}, "
                        f"and rank {other} in {remote[key]}.\n{MISMATCH_ADVICE}"
                    )
        return None

    def _status_file(self, rank: int) -> Path:
        return self._run.private / f"waiting-{self._place.attempt}-{rank}.json"

    def _stop_if_overdue(self) -> None:
        self._asked_at = self._asked_at or time.monotonic()
        if time.monotonic() > self._asked_at + _FINISH_SECONDS:
            try:
                self._run.end("stopped", reason="it was stopped in prepare() or export()")
            finally:
                os._exit(Exit.STOPPED)

    def _run_before_exit(self) -> None:
        """Run `before_exit` for as long as its heartbeats show that it is not stuck too."""
        if self.before_exit is None:
            return
        thread = threading.Thread(target=self.before_exit, daemon=True)
        self.heartbeat()
        thread.start()
        while thread.is_alive() and time.monotonic() < self._last_heartbeat + _SAVE_SECONDS:
            faulthandler.dump_traceback_later(_SAVE_SECONDS, exit=True, file=sys.stderr)
            thread.join(_POLL_SECONDS)

    def _end(self, error: str) -> None:
        faulthandler.dump_traceback_later(_SAVE_SECONDS, exit=True, file=sys.stderr)
        print("The run has stalled. This rank's stack follows.", file=sys.stderr, flush=True)
        faulthandler.dump_traceback(sys.stderr)
        try:
            self._run_before_exit()
            faulthandler.dump_traceback_later(_SAVE_SECONDS, exit=True, file=sys.stderr)
            self._run.end("failed", error=error, failed_rank=self._place.rank)
            time.sleep(_GRACE_SECONDS)
        finally:
            os._exit(Exit.FAILED)
