"""End a rank that has stopped making progress, once its finished steps are saved."""

import faulthandler
import json
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

from launcher.base.errors import Exit
from launcher.base.files import write_json
from launcher.distributed.place import Place
from launcher.distributed.status import Fault, RankStatus, Silence
from launcher.records.folder import RunFolder

_POLL_SECONDS = 0.5
_GRACE_SECONDS = 2.0  # for the main thread to notice that another rank is lost
_SAVE_SECONDS = 60.0  # without a heartbeat, for a stalled rank that is saving its finished steps
_FINISH_SECONDS = 10.0  # that `prepare` or `export` has once a stop is asked for
_QUIET_SECONDS = 2.0  # without a heartbeat, after which a rank says what it waits in

MISMATCH_ADVICE = (
    "Look for code that runs on only some ranks, or a different number of times: a collective in "
    "the recipe or in a metric library or, where weights are sharded, a path through the model "
    "that depends on the batch."
)


def timeout_message(status: RankStatus) -> str:
    if (seconds := status.allowed_silence) < status.timeout:
        return (
            f"a rank made no progress for {seconds:.0f} seconds, where a step takes "
            f"{status.longest_step:.2g} at most.\nEach rank's stack is in its log."
        )
    return (
        f"a rank made no progress for train.timeout={seconds:g} seconds; each rank's stack is in "
        "its log.\nIf a step can really take that long, raise train.timeout."
    )


class Watchdog:
    """A thread that ends the rank unless `heartbeat` is called often enough.

    That is every `timeout` seconds, or as the `StepClock` has put into `status`. It acts much
    sooner if this rank and the next wait in collectives that can never meet, or if another rank is
    lost. A rank that freezes with the GIL stops this thread too, and is left to its supervisor.
    """

    def __init__(
        self, run: RunFolder, place: Place, timeout: float | None, status: RankStatus | None = None
    ) -> None:
        self.status = status or RankStatus()
        self.status.timeout = timeout or 0
        self._run = run
        self._place = place
        self._published: dict[str, str] = {}  # the collectives that this rank has said it waits in
        self._next_look = _QUIET_SECONDS
        self._stop_asked: Callable[[], bool] = lambda: False  # in code that never looks itself
        self._asked_at: float | None = None
        self.before_exit: Callable[[], object] | None = None  # called before a stalled rank ends

    def heartbeat(self) -> None:
        self.status.heartbeats += 1

    def paused(self) -> AbstractContextManager[None]:
        return self.with_timeout(0)

    @contextmanager
    def with_timeout(self, seconds: float) -> Iterator[None]:
        before = self.status.timeout
        self.heartbeat()
        self.status.timeout = seconds
        try:
            yield
        finally:
            self.heartbeat()
            self.status.timeout = before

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
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()

    def _watch(self, done: threading.Event) -> None:
        status, silence, since_loss = self.status, Silence(), Silence()
        while not done.is_set():
            status.ticks += 1
            allowed = status.allowed_silence  # first, since it changes just after a heartbeat
            if (quiet := silence.poll(status.heartbeats)) > allowed:
                self._end(Fault("hang", timeout_message(status)))
            # The main thread has time to get an error from its next collective, or to block in it.
            waited = since_loss.poll(status.has_lost_peer)
            if status.has_lost_peer and waited > _GRACE_SECONDS + 2 * status.longest_step:
                self._end(Fault("collective", "another rank was lost."))
            if mismatch := self._find_mismatch(quiet):
                self._end(Fault("error", mismatch))
            if self._stop_asked():
                self._stop_if_overdue()
            done.wait(_POLL_SECONDS)
        self._waiting_file(self._place.rank).unlink(missing_ok=True)

    def _find_mismatch(self, quiet: float) -> str | None:
        """Compare pending collectives with the next rank, through files, since both are stuck."""
        rank, size = self._place.rank, self._place.size
        has_torch = "launcher.distributed.torch_internals.collectives" in sys.modules
        if size == 1 or quiet < _QUIET_SECONDS or not has_torch:
            self._next_look = _QUIET_SECONDS
            return None
        from launcher.distributed.torch_internals.collectives import unfinished_collectives

        with suppress(OSError, ValueError):
            if quiet >= self._next_look:  # ever more rarely, since a look holds the GIL for a while
                self._next_look = 1.5 * quiet
                self.status.is_waiting = bool(local := unfinished_collectives())
                if local and local != self._published:
                    write_json(self._waiting_file(rank), local)
                self._published = local
            other, local = (rank + 1) % size, self._published
            remote = json.loads(self._waiting_file(other).read_bytes()) if local else {}
            for key in local.keys() & remote.keys():
                if local[key] != remote[key]:
                    return (
                        f"the ranks' collectives do not match: rank {rank} waits in {local[key]}, "
                        f"and rank {other} in {remote[key]}.\n{MISMATCH_ADVICE}"
                    )
        return None

    def _waiting_file(self, rank: int) -> Path:
        return self._run.private / f"waiting-{self._place.attempt}-{rank}.json"

    def _stop_if_overdue(self) -> None:
        self._asked_at = self._asked_at or time.monotonic()
        if time.monotonic() > self._asked_at + _FINISH_SECONDS:
            try:
                self._run.end("stopped", reason="it was stopped in prepare() or export()")
            finally:
                os._exit(Exit.STOPPED)

    def _end(self, fault: Fault) -> None:
        status = self.status
        status.report(fault)
        status.step_timeout, status.timeout = 0, _SAVE_SECONDS  # in case the save freezes
        try:
            print("The run has stalled. This rank's stack follows.", file=sys.stderr, flush=True)
            faulthandler.dump_traceback(sys.stderr)
            self._run_before_exit()
        finally:
            os._exit(Exit.FAILED)

    def _run_before_exit(self) -> None:
        """Run `before_exit` for as long as its heartbeats show that it is not stuck too."""
        if self.before_exit is None:
            return
        thread, silence = threading.Thread(target=self.before_exit, daemon=True), Silence()
        thread.start()
        while thread.is_alive() and silence.poll(self.status.heartbeats) < _SAVE_SECONDS:
            self.status.ticks += 1
            thread.join(_POLL_SECONDS)
