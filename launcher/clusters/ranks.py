"""Fork one attempt's ranks on this machine, watch them, and say how each has ended."""

import atexit
import json
import os
import signal
import sys
import traceback
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from tempfile import TemporaryFile
from typing import NoReturn

from launcher.base import signals
from launcher.base.descriptors import unshare_files
from launcher.base.errors import Exit
from launcher.clusters import postmortem
from launcher.clusters.diagnosis import RankReport
from launcher.distributed.place import Place
from launcher.distributed.status import Activity, Fault, RankStatus, Silence, node_name
from launcher.records.folder import RunFolder
from launcher.records.plan import Plan
from launcher.worker.main import leave, work
from launcher.worker.watchdog import timeout_message

_LOG_BYTES = 1 << 16
_FROZEN_MARGIN_SECONDS = 1.5  # so that a watchdog that still runs acts first
# Attempts append to one log. This line separates them, so that old stacks are not reported.
_NEW_ATTEMPT = "\n---- the run starts again ----\n"


@dataclass
class _Rank:
    """One rank's process."""

    number: int
    pid: int
    status: RankStatus
    exit: int | None = None  # its exit status, or minus the signal that ended it
    was_killed: bool = False  # by its supervisor
    silence: Silence = field(default_factory=Silence)


class Ranks:
    """The processes of one attempt's ranks on this machine. Creating it starts them."""

    def __init__(self, plan: Plan, places: list[Place]) -> None:
        self._run = plan.run
        plan.run.log(0).parent.mkdir(exist_ok=True)  # copying a run may have left it out
        self._ranks = [_start(plan, place) for place in places]
        self.first = self._ranks[0].status

    @property
    def exits(self) -> list[int | None]:
        return [rank.exit for rank in self._ranks]

    @property
    def _living(self) -> list[_Rank]:
        return [rank for rank in self._ranks if rank.exit is None]

    def poll(self) -> bool:
        """Note the ranks that have ended or frozen. Returns whether any has done so by a fault."""
        is_any_frozen = False
        for rank in self._living:
            status = rank.status
            rank.exit, allowed = _reap(rank.pid, wait=False), status.allowed_silence
            frozen_for = rank.silence.poll((status.ticks, status.heartbeats))
            if rank.exit is None and frozen_for > allowed + _FROZEN_MARGIN_SECONDS:
                status.report(Fault("hang", timeout_message(status)))
                status.is_waiting = status.can_save_alone = False
                is_any_frozen = True
        return is_any_frozen or not set(self.exits) <= {None, Exit.OK, Exit.STOPPED}

    def ask_to_stop(self) -> None:
        for rank in self._ranks:
            rank.status.is_stopping = True

    def announce_loss(self) -> None:
        """Tell the ranks not to wait for one another any more."""
        for rank in self._ranks:
            rank.status.has_lost_peer = True

    def dump_stacks(self) -> bool:
        """Have the living ranks write their stacks to their logs. False if there is none."""
        watched = [rank for rank in self._living if rank.status.ticks]
        for rank in watched:
            os.kill(rank.pid, signals.DUMP_STACK)
            os.kill(rank.pid, signal.SIGCONT)
        return bool(watched)

    def kill(self, *, spare_savers: bool = False) -> None:
        doomed = [r for r in self._living if not (spare_savers and r.status.can_save_alone)]
        for rank in doomed:
            os.kill(rank.pid, signal.SIGKILL)
        for rank in doomed:
            rank.exit = _reap(rank.pid, wait=True)
            rank.was_killed = rank.exit == -signal.SIGKILL

    def reports(self) -> list[RankReport]:
        return list(map(self._report, self._ranks))

    def _report(self, rank: _Rank) -> RankReport:
        status, fault = rank.status, rank.status.fault
        if rank.exit is not None and not (rank.was_killed or fault):
            log = attempt_log(self._run, rank.number)
            fault = postmortem.cause_of_death(rank.number, rank.exit, log)
        return RankReport(
            rank=rank.number,
            node=node_name(),
            fault=fault,
            during=Activity(status.activity).name.lower(),
            step=status.step,
            stepped_at=status.stepped_at,
            mean_step_seconds=status.step_seconds / max(1, status.steps_taken),
            is_waiting=status.is_waiting,
            is_stopping=status.is_stopping,
        )


def attempt_log(run: RunFolder, rank: int) -> str:
    """The end of what a rank has printed in its latest attempt."""
    path = run.log(rank)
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


def _start(plan: Plan, place: Place) -> _Rank:
    sys.stdout.flush()
    sys.stderr.flush()
    # A write to a mapped file on a full disk would kill the rank, so this one is in memory.
    is_linux = sys.platform == "linux"
    with os.fdopen(os.memfd_create("rank"), "rb") if is_linux else TemporaryFile() as file:
        status = RankStatus.shared(file.fileno())
        with signals.blocked():  # until the rank has installed its handlers
            if not (pid := os.fork()):
                _become_rank(plan, place, status, file.fileno())
    return _Rank(place.rank, pid, status)


def _become_rank(plan: Plan, place: Place, shared: RankStatus, descriptor: int) -> NoReturn:
    status: int = Exit.FAILED
    try:
        os.setpgid(0, 0)  # the terminal's Ctrl-C then goes only to the parent, which forwards it
        signals.die_with_parent()
        is_restart = plan.run.log(place.rank).exists()
        log = os.open(plan.run.log(place.rank), os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        with suppress(OSError):  # a full log harms no run
            os.write(log, _NEW_ATTEMPT.encode() * is_restart)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(log, 1)
        os.dup2(log, 2)
        sys.stdout, sys.stderr = (os.fdopen(fd, "w", 1, "utf-8", closefd=False) for fd in (1, 2))
        # Libraries read the environment as they load, which only a new interpreter does again.
        if "torch" in sys.modules and (plan.environment or not plan.forkable):
            arguments = ["-m", "launcher.worker.main", plan.folder, json.dumps(asdict(place))]
            arguments.append(str(descriptor))
            os.set_inheritable(descriptor, True)
            environment = {**os.environ, **plan.environment}
            os.execve(sys.executable, [sys.executable, "-u", *arguments], environment)
        unshare_files()  # such as a data file that the recipe's module opened as it was imported
        atexit._clear()  # noqa: SLF001 (those are the parent's)
        status = work(plan, place, shared)
    except BaseException:
        traceback.print_exc()
    finally:
        leave(status)
