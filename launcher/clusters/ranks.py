"""Fork a run's ranks on this machine, and kill them all when one fails."""

import atexit
import json
import os
import signal
import sys
import time
import traceback
import uuid
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import NoReturn

from launcher.base import signals
from launcher.base.descriptors import unshare_files
from launcher.base.errors import Exit
from launcher.clusters import postmortem
from launcher.distributed.place import Place
from launcher.runs.plan import Plan
from launcher.runs.restart import is_asked
from launcher.worker.main import leave, work
from launcher.worker.watchdog import is_stall, timeout_message

_TIME_TO_DUMP_STACKS = 0.5
_RESTART_POLL_SECONDS = 2.0
_LOG_BYTES = 1 << 16
# Attempts append to one log. This line separates them, so that old stacks are not reported.
_NEW_ATTEMPT = "\n---- the run starts again ----\n"


class Ranks:
    """The processes of one run's ranks on this machine. Creating it starts them."""

    def __init__(self, plan: Plan, places: list[Place]) -> None:
        self.plan = plan
        self._is_stopping = False
        self._may_restart, self._polled_at = plan.train.finds_micro_batch, 0.0
        self._begin(places)

    def _begin(self, places: list[Place]) -> None:
        plan, self._places = self.plan, places
        plan.run.log(0).parent.mkdir(exist_ok=True)  # copying a run may have left it out
        self._pids = {place.rank: _start(plan, place) for place in places}
        self._statuses: dict[int, int] = {}

    def signal(self, number: int) -> None:
        for rank, pid in self._pids.items():
            if rank not in self._statuses:
                with suppress(ProcessLookupError):  # a signal handler may call this during `poll`
                    os.kill(pid, number)

    def ask_to_stop(self) -> None:
        self._is_stopping = True
        self.signal(signal.SIGUSR2)

    def poll(self) -> Exit | None:
        """How the ranks ended, once all have. When one fails, the others are killed."""
        for rank, pid in self._pids.items():
            if rank not in self._statuses and (status := _reap(pid, wait=False)) is not None:
                self._statuses[rank] = status
        failed = {r: s for r, s in self._statuses.items() if s not in (Exit.OK, Exit.STOPPED)}
        if self._may_restart and self._is_asked_to_restart(bool(failed)):
            self._restart()
            return None
        if failed:
            return self._fail(failed)
        if len(self._statuses) < len(self._pids):
            return None
        if 0 in self._pids:  # it records the end before it exits, unless the recipe exits for it
            self.plan.run.end("failed", error="the ranks exited before the run was over.")
        return Exit(max(self._statuses.values()))

    def kill(self) -> None:
        self.signal(signal.SIGKILL)
        for rank, pid in self._pids.items():
            if rank not in self._statuses:
                self._statuses[rank] = _reap(pid, wait=True) or 0

    def _is_asked_to_restart(self, has_failed: bool) -> bool:
        """Whether a rank has asked, by a file, for a restart after running out of memory.

        It may be on another node, while the ranks here wait for it in a collective.
        """
        if not has_failed and time.monotonic() < self._polled_at + _RESTART_POLL_SECONDS:
            return False
        self._polled_at = time.monotonic()
        return is_asked(self.plan.run, self._places[0].attempt, "restart")

    def _restart(self) -> None:
        self.kill()
        earlier = self._places[0].attempt
        attempt = uuid.uuid5(uuid.NAMESPACE_OID, earlier).hex  # the same on all nodes
        self._begin([replace(place, attempt=attempt) for place in self._places])
        if self._is_stopping or is_asked(self.plan.run, earlier, "stop"):
            self.ask_to_stop()

    def _fail(self, failed: dict[int, int]) -> Exit:
        run = self.plan.run
        # A rank that was killed could record nothing, and the errors of others follow from that.
        # An abort does not show the culprit: gloo and NCCL abort when they lose a peer.
        silent = [r for r, status in failed.items() if status not in (*Exit, -signal.SIGABRT)]
        rank = (silent or list(failed))[0]
        log = self._log(rank)
        error = postmortem.cause_of_death(rank, failed[rank], log)
        if failed[rank] == Exit.FAILED and "\nTimeout (" in log:
            error = timeout_message(self.plan.train.timeout)
        try:
            run.end("failed", error=error, failed_rank=rank)
            with run.editing() as record:
                if record.state == "failed" and (silent or is_stall(error)):
                    record.error, record.failed_rank, record.traceback = error, rank, None
            if postmortem.is_crash(failed[rank]) or is_stall(record.error or ""):
                self._record_stacks(rank)
        finally:
            self.kill()
        return Exit.REFUSED if failed[rank] == Exit.REFUSED else Exit.FAILED

    def _record_stacks(self, first: int) -> None:
        """Have the living ranks write their stacks to their logs, and collect those of all."""
        self.signal(signals.DUMP_STACK)
        self.signal(signal.SIGCONT)
        time.sleep(_TIME_TO_DUMP_STACKS)
        ranks = dict.fromkeys([first, *range(self.plan.world_size)])
        self.plan.run.update(stacks=postmortem.stacks({rank: self._log(rank) for rank in ranks}))

    def _log(self, rank: int) -> str:
        """The end of what a rank has printed in this attempt."""
        path = self.plan.run.log(rank)
        with suppress(OSError), path.open("rb") as file:
            file.seek(max(0, _size(path) - _LOG_BYTES))
            return "\n" + file.read().decode(errors="replace").rpartition(_NEW_ATTEMPT)[2]
        return ""


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def _reap(pid: int, wait: bool) -> int | None:
    """The rank's exit status, if it has ended. Whatever it started is ended with it."""
    done, status = os.waitpid(pid, 0 if wait else os.WNOHANG)
    if not done:
        return None
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)
    return os.waitstatus_to_exitcode(status)


def _start(plan: Plan, place: Place) -> int:
    sys.stdout.flush()
    sys.stderr.flush()
    with signals.blocked():  # until the rank has installed its handlers
        if not (pid := os.fork()):
            _become_rank(plan, place)
    return pid


def _become_rank(plan: Plan, place: Place) -> NoReturn:
    status: int = Exit.FAILED
    try:
        os.setpgid(0, 0)  # the terminal's Ctrl-C then goes only to the parent, which forwards it
        signals.die_with_parent()
        log = os.open(plan.run.log(place.rank), os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        with suppress(OSError):  # a full log harms no run
            os.write(log, _NEW_ATTEMPT.encode() * bool(os.fstat(log).st_size))
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(log, 1)
        os.dup2(log, 2)
        sys.stdout, sys.stderr = (os.fdopen(fd, "w", 1, "utf-8", closefd=False) for fd in (1, 2))
        # Libraries read the environment as they load, which only a new interpreter does again.
        if "torch" in sys.modules and (plan.environment or not plan.forkable):
            arguments = ["-m", "launcher.worker.main", plan.folder, json.dumps(asdict(place))]
            environment = {**os.environ, **plan.environment}
            os.execve(sys.executable, [sys.executable, "-u", *arguments], environment)
        unshare_files()  # such as a data file that the recipe's module opened as it was imported
        atexit._clear()  # noqa: SLF001 (those are the parent's)
        status = work(plan, place)
    except BaseException:
        traceback.print_exc()
    finally:
        leave(status)
