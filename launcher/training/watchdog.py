"""End a run in which a rank has stopped making progress."""

import faulthandler
import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from launcher.base.errors import Exit
from launcher.runs.folder import RunFolder

_TICK = 0.5
_GRACE = 2.0  # for the other ranks, which stalled at the same time, to write their stacks too


def timeout_message(timeout: float | None) -> str:
    return (
        f"a rank made no progress for train.timeout={timeout} seconds; each rank's stack is in "
        "its log.\nIf a step can really take that long, raise train.timeout."
    )


class Watchdog:
    """A thread that ends the rank unless `beat` is called at least every `timeout` seconds."""

    def __init__(self, run: RunFolder, rank: int, timeout: float | None) -> None:
        self._run = run
        self._rank = rank
        self._timeout = timeout
        self._deadline: float | None = None

    def beat(self) -> None:
        if self._timeout:
            self._deadline = time.monotonic() + self._timeout

    @contextmanager
    def paused(self) -> Iterator[None]:
        self._deadline = None
        yield
        self.beat()

    @contextmanager
    def watching(self) -> Iterator[None]:
        done = threading.Event()
        thread = threading.Thread(target=self._watch, args=(done,), daemon=True)
        self.beat()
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
                faulthandler.dump_traceback_later(left + 3 * _TICK, exit=True, file=sys.stderr)
            else:
                self._expire()
            done.wait(_TICK)

    def _expire(self) -> None:
        faulthandler.dump_traceback_later(10 * _GRACE, exit=True, file=sys.stderr)
        print("Timeout: this rank's stack follows.", file=sys.stderr, flush=True)
        faulthandler.dump_traceback(sys.stderr)
        try:
            self._run.end("failed", error=timeout_message(self._timeout), failed_rank=self._rank)
            time.sleep(_GRACE)
        finally:
            os._exit(Exit.FAILED)
