"""What each task of a submitted job runs: a supervisor for its rank of each of the job's runs.

A job has one run, or under `cluster.pack` several. The task of rank 0 also decides the job's
course. A script in the job's snapshot calls `main`, with a file that lists its array's run folders.
"""

import importlib
import json
import os
import signal
import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

from launcher.base import signals
from launcher.base.errors import Exit, Refusal, labelled
from launcher.base.files import read_bytes
from launcher.base.libraries import import_torch, importing
from launcher.clusters.slurm.attempt import Attempt, own_job_id
from launcher.clusters.slurm.script import Notes
from launcher.clusters.slurm.stopping import after_stop
from launcher.clusters.supervisor import Supervisor
from launcher.records.plan import Plan
from launcher.records.stored import load_plan

_POLL_SECONDS = 0.1
_READ_SECONDS = 1.0  # between looks at the records of a pack
_LINGER_SECONDS = 30.0  # for which the ranks of a pack's run may outlast its end
_IMPORTED_BY_RANKS = (
    *("launcher.worker.session", "launcher.records.entering", "launcher.distributed.rendezvous"),
    *("hydra.utils", "pydantic.type_adapter"),
)


def run_task(folder: str) -> NoReturn:
    """Jobs that release 0.1 queued call this."""
    sys.exit(_Task([folder], None).run())


def main() -> NoReturn:
    listing = Path(sys.argv[1])
    entry = json.loads(read_bytes(listing))[int(os.environ.get("SLURM_ARRAY_TASK_ID", 0))]
    # A rank that is a new interpreter looks for modules in the working directory first.
    paths = filter(None, os.environ["PYTHONPATH"].split(os.pathsep))
    os.environ["PYTHONPATH"] = os.pathsep.join(str(Path(path).absolute()) for path in paths)
    os.chdir(Path(sys.argv[0]).parent)
    sys.exit(_Task(entry if isinstance(entry, list) else [entry], listing).run())


class _Task:
    """One task of one `srun`."""

    def __init__(self, folders: list[str], listing: Path | None) -> None:
        self._received = signals.install_handlers()
        self._is_first, self._is_pack = os.environ["SLURM_PROCID"] == "0", len(folders) > 1
        self._running: dict[Attempt, Supervisor] = {}
        self._ended_at: dict[Attempt, float] = {}
        self._exits: dict[Attempt, Exit] = {}
        plans: list[Plan] = []
        for folder in folders:
            with self._sparing_others():
                plans.append(load_plan(Path(folder)))
        fewest = plans[0].node_counts[-1] if plans else 1
        self._notes = Notes(
            listing.parent if listing else plans[0].run.private, own_job_id(), fewest
        )
        self._attempts = [Attempt(plan, listing, self._notes) for plan in plans]

    def run(self) -> Exit:
        supervisors = self._start()
        looked_at = time.monotonic()
        while self._running:
            is_time = self._is_pack and time.monotonic() > looked_at + _READ_SECONDS
            looked_at = time.monotonic() if is_time else looked_at
            for attempt in list(self._running):
                with self._sparing_others(attempt):
                    self._poll(attempt, reads_record=is_time)
            time.sleep(_POLL_SECONDS * bool(self._running))
        if self._is_first and supervisors:
            self._decide_course(supervisors)
        exits = set(self._exits.values())
        # Any other status would have rank 0 killed before it requeues, or before a pack has ended.
        if not self._is_first and (self._is_pack or Exit.STOPPED in exits):
            return Exit.OK
        return max(exits, default=Exit.FAILED)

    def _start(self) -> dict[Attempt, Supervisor]:
        begun = []
        for attempt in self._attempts:
            with self._sparing_others(attempt):
                if attempt.begin():
                    begun.append(attempt)
                    continue
                self._exits[attempt] = (
                    Exit.OK if attempt.plan.run.load().is_finished else Exit.FAILED
                )
                if self._is_first and self._is_pack:
                    attempt.leave_pack()
        if self._is_first and begun:
            self._notes.ask("again")  # which stands if this process is killed
        if begun[1:] and all(each.plan.forkable and not each.plan.environment for each in begun):
            import_torch()  # once for the whole pack, whose ranks are forked from this process
            with importing():
                for name in _IMPORTED_BY_RANKS:
                    importlib.import_module(name)
        for attempt in begun:
            place = replace(attempt.place, jobs_at_once=len(begun), jobs_on_device=len(begun))
            with self._sparing_others(attempt):
                supervisor = Supervisor(attempt.plan, [place], attempt.allocation, place.is_restart)
                self._running[attempt] = supervisor
        return dict(self._running)

    def _poll(self, attempt: Attempt, reads_record: bool) -> None:
        supervisor, run = self._running[attempt], attempt.plan.run
        if self._received:
            supervisor.ask_to_stop()
        if reads_record:
            self._follow_record(attempt)
        if attempt not in self._running or (status := supervisor.poll()) is None:
            return
        del self._running[attempt]
        self._exits[attempt], record = status, run.load()
        if status in (Exit.FAILED, Exit.REFUSED) and record.error:
            print(
                labelled(f"error in {run.path}" if self._is_pack else "error", record.error),
                file=sys.stderr,
            )
        # What a signal or a lost node has ended goes on if the job is requeued.
        has_lost_node = bool(record.incidents) and record.incidents[-1]["kind"] == "node"
        is_own_end = not (self._received or (has_lost_node and record.state == "failed"))
        if self._is_first and self._is_pack and is_own_end and not record.is_active:
            attempt.leave_pack()

    def _follow_record(self, attempt: Attempt) -> None:
        """SLURM can signal only the whole job, so one run of a pack is ended through its record."""
        supervisor, record = self._running[attempt], attempt.plan.run.load()
        if record.cancel_requested:
            supervisor.ask_to_stop()
        if record.is_active and attempt.is_current_submission(record):
            return
        ended_at = self._ended_at.setdefault(attempt, time.monotonic())
        is_lingering = time.monotonic() > ended_at + _LINGER_SECONDS
        if is_lingering or not attempt.is_current_submission(record):
            supervisor.kill()
            del self._running[attempt]
            self._exits[attempt] = Exit.OK if record.is_finished else Exit.STOPPED
            if self._is_first and not self._received:
                attempt.leave_pack()

    def _decide_course(self, supervisors: dict[Attempt, Supervisor]) -> None:
        """Tell the script or SLURM whether the job is to go on."""
        stopped, is_moving = [], False
        for attempt, supervisor in supervisors.items():
            with self._sparing_others(attempt):
                record = attempt.plan.run.load()
                if self._exits[attempt] == Exit.STOPPED and attempt.is_current_submission(record):
                    is_moving |= record.is_active  # its supervisor has asked for other nodes
                    stopped += [(attempt, supervisor.fault_while_stopping)] * (
                        record.state == "stopped"
                    )
        if not is_moving:
            self._notes.ask(None)
        if stopped:
            after_stop(stopped, warned=signal.SIGUSR2 in self._received)

    @contextmanager
    def _sparing_others(self, attempt: Attempt | None = None) -> Iterator[None]:
        """In a pack, a run whose folder has been deleted or damaged must not end the task."""
        try:
            yield
        except (OSError, Refusal):
            if not self._is_pack:
                raise
            traceback.print_exc()
            if attempt:
                self._exits[attempt] = Exit.FAILED
                if supervisor := self._running.pop(attempt, None):
                    supervisor.kill()
