"""Begin a run's attempt in a SLURM task: record it, and account for what has ended the last one."""

import os
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from launcher.base.errors import some
from launcher.clusters import awaiting
from launcher.clusters.board import Board
from launcher.clusters.diagnosis import Diagnosis, RankReport, diagnose
from launcher.clusters.ledger import add_incident
from launcher.clusters.slurm import queue
from launcher.clusters.slurm.allocation import SlurmAllocation, why_not_requeue
from launcher.clusters.slurm.script import Notes
from launcher.clusters.supervisor import why_not_restart
from launcher.distributed.place import Place
from launcher.distributed.status import Fault
from launcher.records.incidents import Action
from launcher.records.plan import Plan
from launcher.records.record import Record

_TIMEOUT_SECONDS = 60
REQUEUED = "SLURM has requeued it"


def own_job_id() -> str:
    """Not SLURM_JOB_ID for a task of an array: the last task's is that of the whole array."""
    array = os.environ.get("SLURM_ARRAY_JOB_ID")
    return f"{array}_{os.environ['SLURM_ARRAY_TASK_ID']}" if array else os.environ["SLURM_JOB_ID"]


class Attempt:
    """One run, as one task of one `srun` sees it. Each `srun` is an attempt in the run's record."""

    def __init__(self, plan: Plan, listing: Path | None, notes: Notes) -> None:
        self.listing, self.notes, self.job_id = listing, notes, own_job_id()
        self.requeues = int(os.environ.get("SLURM_RESTART_COUNT", 0))
        # Once a resumed job has been requeued, a refusal no longer undoes the resume.
        self.plan = replace(
            plan, from_snapshot=True, resumed=None if self.requeues else plan.resumed
        )
        rank, size, local_rank = (
            int(os.environ[f"SLURM_{name}"]) for name in ("PROCID", "STEP_NUM_TASKS", "LOCALID")
        )
        self._allocation_id = f"{self.job_id}.{self.requeues}."
        attempt = self._allocation_id + os.environ.get("SLURM_STEP_ID", "0")
        self.place = Place(attempt, rank, size, local_rank, plan.devices)
        self.allocation = SlurmAllocation(plan, notes, size // plan.devices)

    def begin(self) -> bool:
        """Record the new attempt, on rank 0 or if that is late. False if the job must not run."""
        record = self._wait_for_rank_zero()
        is_open = record.attempt == self.place.attempt or _is_over(record)
        if not self.place.rank or (self.is_current_submission(record) and not is_open):
            record = self._open_attempt()
        if not self.is_current_submission(record):
            print(
                f"{self.plan.folder} has ended or been planned again since this job's submission."
            )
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
            is_known = record.attempt == self.place.attempt or not self.is_current_submission(
                record
            )
            if is_known or _is_over(record) or time.monotonic() > deadline:
                return record
            time.sleep(pause := min(2.0, 1.5 * pause))

    def is_current_submission(self, record: Record) -> bool:
        """False if the run has been submitted again since this job was."""
        return not self.listing or record.submission == self.listing.stem

    def _open_attempt(self) -> Record:
        with self.plan.run.editing() as record:
            if self.is_current_submission(record):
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
            return node_failure(lost, reports)
        found = diagnose(reports, record.world_size, record.nodes) if reports else None
        if found and found.fault.kind != "node" and action == "restart":
            return found
        if action == "restart":
            nodes = found.nodes if found else []
            return Diagnosis(Fault("killed", "a task was killed."), reports, nodes=nodes)
        return found if found and found.nodes else interruption(REQUEUED, reports)

    def leave_pack(self) -> None:
        """The run has ended for good, so a requeue of its pack is not to start it again."""
        with self.plan.run.editing() as record:
            if record.pack and self.is_current_submission(record):
                record.submission = None


def node_failure(nodes: list[str], reports: Sequence[RankReport]) -> Diagnosis:
    return Diagnosis(Fault("node", f"node {some(nodes)} has failed."), reports, nodes=nodes)


def interruption(cause: str, reports: Sequence[RankReport]) -> Diagnosis:
    return Diagnosis(Fault("interruption", cause), reports)


def _is_over(record: Record) -> bool:
    return record.is_finished or bool(record.cancel_requested)
