"""What each task of a submitted job runs: one rank's supervisor, and on rank 0 the job's course.

A script in the job's snapshot calls `main`, with a file that lists its array's run folders.
"""

import json
import os
import signal
import sys
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

from launcher.base import signals
from launcher.base.errors import Exit, Failure, labelled, some
from launcher.base.files import read_bytes
from launcher.clusters import awaiting
from launcher.clusters.board import Board
from launcher.clusters.diagnosis import Diagnosis, RankReport, diagnose
from launcher.clusters.external import wait_forwarding_signals
from launcher.clusters.ledger import add_incident
from launcher.clusters.slurm import queue
from launcher.clusters.slurm.allocation import SlurmAllocation, why_not_requeue
from launcher.clusters.slurm.script import Notes
from launcher.clusters.supervisor import Supervisor, why_not_restart
from launcher.distributed.place import Place
from launcher.distributed.status import Fault
from launcher.records.incidents import Action
from launcher.records.plan import Plan
from launcher.records.record import Record
from launcher.records.stored import load_plan

_TIMEOUT_SECONDS = 60
_REQUEUED = "SLURM has requeued it"
ENDED_BY_WARNING = (
    "the warning of the time limit has ended the job, which so cannot be requeued. A wrapper in "
    "cluster.container or cluster.python must `exec` Python."
)


def run_task(folder: str, listing: Path | None = None) -> NoReturn:
    """Run this task's rank of the run in `folder`. Jobs that release 0.1 queued call this."""
    received = signals.install_handlers()
    task = _Task(load_plan(Path(folder)), listing)
    plan, is_first = task.plan, task.place.rank == 0
    if not task.begin():
        sys.exit(Exit.OK if plan.run.load().state == "completed" else Exit.FAILED)
    if is_first:
        task.notes.ask("again")  # which stands if this process is killed
    supervisor = Supervisor(plan, [task.place], task.allocation, task.place.is_restart)
    status = wait_forwarding_signals(supervisor, received)
    if status == Exit.STOPPED:
        if not is_first:
            sys.exit(Exit.OK)  # any other status would have rank 0 killed before it requeues
        task.after_stop(signal.SIGUSR2 in received, supervisor.fault_while_stopping)
    elif is_first:
        task.notes.ask(None)
    if status in (Exit.FAILED, Exit.REFUSED) and (error := plan.run.load().error):
        print(labelled("error", error), file=sys.stderr)
    sys.exit(status)


class _Task:
    """One task of one `srun` of a SLURM job. Each `srun` is an attempt in the run's record."""

    def __init__(self, plan: Plan, listing: Path | None) -> None:
        self.listing = listing
        get = os.environ.get
        # Not SLURM_JOB_ID for a task of an array: the last task's is that of the whole array.
        array = get("SLURM_ARRAY_JOB_ID")
        self.job_id = (
            f"{array}_{get('SLURM_ARRAY_TASK_ID')}" if array else os.environ["SLURM_JOB_ID"]
        )
        self.requeues = int(get("SLURM_RESTART_COUNT", 0))
        # Once a resumed job has been requeued, a refusal no longer undoes the resume.
        self.plan = replace(
            plan, from_snapshot=True, resumed=None if self.requeues else plan.resumed
        )
        rank, size, local_rank = (
            int(os.environ[f"SLURM_{name}"]) for name in ("PROCID", "STEP_NUM_TASKS", "LOCALID")
        )
        self._allocation_id = f"{self.job_id}.{self.requeues}."
        attempt = self._allocation_id + get("SLURM_STEP_ID", "0")
        self.place = Place(attempt, rank, size, local_rank, plan.devices)
        folder = listing.parent if listing else plan.run.private
        self.notes = Notes(folder, self.job_id, plan.node_counts[-1])
        self.allocation = SlurmAllocation(plan, self.notes, size // plan.devices)

    def begin(self) -> bool:
        """Record the new attempt, on rank 0 or if that is late. False if the job must not run."""
        record = self._wait_for_rank_zero()
        is_open = record.attempt == self.place.attempt or _is_over(record)
        if not self.place.rank or (self._is_current_submission(record) and not is_open):
            record = self._open_attempt()
        if not self._is_current_submission(record):
            print("the run has been planned again since this job was submitted.")
            return False
        if _is_over(record):
            self.plan.run.end("cancelled")
        elif self.place.size not in (count * self.plan.devices for count in self.plan.node_counts):
            self.plan.run.end(
                "failed",
                error=f"srun started {self.place.size} tasks, but hardware.nodes and "
                f"hardware.devices make {self.plan.world_size}.\nCheck cluster.srun_args.",
            )
        else:
            has_faulted = bool(record.incidents) and record.incidents[-1]["action"] != "end"
            self.place = replace(self.place, is_restart=has_faulted and bool(record.restarts))
            return record.is_active
        return False

    def _wait_for_rank_zero(self) -> Record:
        """Poll the record until rank 0 has begun this attempt.

        A thousand tasks would queue too long for the record's lock, so they only read it.
        """
        deadline, pause = time.monotonic() + _TIMEOUT_SECONDS * bool(self.place.rank), 0.02
        while True:
            record = self.plan.run.load()
            is_known = record.attempt == self.place.attempt or not self._is_current_submission(
                record
            )
            if is_known or _is_over(record) or time.monotonic() > deadline:
                return record
            time.sleep(pause := min(2.0, 1.5 * pause))

    def _is_current_submission(self, record: Record) -> bool:
        """False if the run has been submitted again since this job was."""
        return not self.listing or record.submission == self.listing.stem

    def _open_attempt(self) -> Record:
        with self.plan.run.editing() as record:
            if self._is_current_submission(record):
                record.job_id, record.owner = self.job_id, None  # sbatch may never have told it
                if record.attempt != self.place.attempt and not _is_over(record):
                    self._take_over(record)
                    record.attempt = self.place.attempt
        return record

    def _take_over(self, record: Record) -> None:
        """Make the record that of this attempt, unless the run may not go on."""
        previous = record.attempt or ""
        action: Action = "restart" if previous.startswith(self._allocation_id) else "requeue"
        if action == "restart" and record.state == "failed":
            return
        if not previous and record.after and (obstacle := awaiting.obstacle(record.after)):
            record.state, record.reason = "cancelled", obstacle
            return
        reports = Board.clear(self.plan.run)
        if previous:
            if not (record.state == "queued" and record.reason):  # as rank 0 leaves it
                add_incident(self.plan.run, record, self._unrecorded_fault(record, action, reports))
            last = record.incidents[-1] if record.incidents else None
            if last and (obstacle := self._obstacle(record, action)):
                last["action"], record.state = "end", "failed"
                record.error = f"{last['cause']}.\n{obstacle}"
                return
            if last:
                last["action"], record.step = action, last["saved_step"]
            record.restarts += 1
        record.state, record.reason, record.nodes = "queued", None, []
        record.clear_error()

    def _obstacle(self, record: Record, action: Action) -> str | None:
        history = record.incidents
        if action == "requeue":
            return why_not_requeue(self.plan, history)
        has_moved = history[-1]["kind"] == "node" or history[-1]["action"] == "restart"
        return why_not_restart(self.plan, history, has_moved=has_moved)

    def _unrecorded_fault(
        self, record: Record, action: Action, reports: list[RankReport]
    ) -> Diagnosis:
        """What has ended the previous attempt, whose first task could not tell."""
        dropped = self.allocation.lost(record.nodes) if action == "restart" else []
        if lost := dropped or queue.down_nodes(record.nodes):
            return _node_failure(lost, reports)
        found = diagnose(reports, record.world_size, record.nodes) if reports else None
        if found and found.fault.kind != "node" and action == "restart":
            return found
        if action == "restart":
            nodes = found.nodes if found else []
            return Diagnosis(Fault("killed", "a task was killed."), reports, nodes=nodes)
        return found if found and found.nodes else _interruption(_REQUEUED, reports)

    def after_stop(self, warned: bool, fault: Diagnosis | None) -> None:
        """The run has stopped. Have it go on, unless it was a person who stopped it."""
        run, record = self.plan.run, self.plan.run.load()
        if record.state != "stopped":
            if not record.is_active:  # otherwise the supervisor has asked for other nodes
                self.notes.ask(None)
            return
        self.notes.ask(None)
        job = queue.details(self.job_id)  # empty in a container, which has no scontrol
        preempted = job.get("PreemptTime", "None") != "None"
        out_of_time = job.get("Reason") == "TimeLimit"
        is_requeued = int(job.get("Restarts", 0)) > self.requeues
        is_running = job.get("JobState", "RUNNING") == "RUNNING" and not is_requeued
        reports = fault.reports if fault else ()
        if (lost := queue.down_nodes(record.nodes)) and job.get("JobState") != "CANCELLED":
            goes_on = is_running and not warned and self.allocation.can_spare(len(lost))
            self._go_on(_node_failure(lost, reports), "restart" if goes_on else "requeue")
            if is_running:  # otherwise SLURM or the guard is requeueing it
                self.notes.ask("again" if goes_on else "requeue")
        elif is_requeued:
            self._go_on(_interruption(_REQUEUED, reports))
        elif not (is_running or preempted or out_of_time):
            run.update(**{"reason": ENDED_BY_WARNING} if warned else {"state": "cancelled"})
        elif warned or preempted or out_of_time:
            cause = "preempted" if preempted else "time limit"
            # The script can also update the request, but it does not outlive the job.
            by_script = not job or (is_running and bool(self.plan.smaller or self.notes.excluded))
            self._requeue(_interruption(cause, reports), by_script)
        elif fault:  # srun has sent the signal, because another task was killed
            self.notes.ask("again")
        else:
            run.update(reason="it was sent a signal to stop")
            self.notes.ask("stopped")

    def _go_on(self, diagnosis: Diagnosis, action: Action = "requeue") -> None:
        """Record an incident for the next attempt, which checks and sets its action."""
        with self.plan.run.editing() as record:
            add_incident(self.plan.run, record, diagnosis)["action"] = action
            record.state, record.reason = "queued", diagnosis.summary

    def _requeue(self, diagnosis: Diagnosis, by_script: bool) -> None:
        run = self.plan.run
        self._go_on(diagnosis)  # first, since the requeue may kill this process
        problem = why_not_requeue(self.plan, run.load().incidents)
        if not problem and by_script:
            self.notes.ask("requeue")
        elif not problem:
            try:
                queue.requeue(self.job_id)
            except Failure as error:
                problem = str(error)
        if problem:
            with run.editing() as record:
                record.state, record.reason = "stopped", problem
                record.incidents[-1]["action"] = "end"


def _node_failure(nodes: list[str], reports: Sequence[RankReport]) -> Diagnosis:
    return Diagnosis(Fault("node", f"node {some(nodes)} has failed."), reports, nodes=nodes)


def _interruption(cause: str, reports: Sequence[RankReport]) -> Diagnosis:
    return Diagnosis(Fault("interruption", cause), reports)


def _is_over(record: Record) -> bool:
    return record.state == "completed" or bool(record.cancel_requested)


def main() -> NoReturn:
    listing = Path(sys.argv[1])
    folders = json.loads(read_bytes(listing))
    # A rank that is a new interpreter looks for modules in the working directory first.
    paths = filter(None, os.environ["PYTHONPATH"].split(os.pathsep))
    os.environ["PYTHONPATH"] = os.pathsep.join(str(Path(path).absolute()) for path in paths)
    os.chdir(Path(sys.argv[0]).parent)
    run_task(folders[int(os.environ.get("SLURM_ARRAY_TASK_ID", 0))], listing)
