"""What each task of a submitted job runs: one rank, and on rank 0 the decision to requeue.

A script in the job's snapshot calls `main`, with a file that lists its array's run folders.
"""

import json
import os
import signal
import sys
import time
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

from launcher.base import signals
from launcher.base.errors import Exit, Failure, labelled
from launcher.base.files import read_bytes, write_text
from launcher.clusters.external import wait_forwarding_signals
from launcher.clusters.ranks import Ranks
from launcher.clusters.slurm import queue
from launcher.clusters.slurm.request import MAX_REQUEUES
from launcher.distributed.place import Place
from launcher.runs.plan import Plan
from launcher.runs.record import Record
from launcher.runs.stored import load_plan

_TIMEOUT_SECONDS = 60
ENDED_BY_WARNING = (
    "the warning of the time limit has ended the job, which so cannot be requeued. A wrapper in "
    "cluster.container or cluster.python must `exec` Python."
)
REQUEUE_FOR_TASKS = """status=$?

# Where the tasks have no scontrol, as in a container, they leave the requeue to this script.
job=${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}${SLURM_ARRAY_TASK_ID:+_$SLURM_ARRAY_TASK_ID}
note=$SUBMITIT_FOLDER/$job.stopped
if why=$(cat "$note" 2>/dev/null) && rm "$note"; then
    if [ "$why" = warned ] || scontrol show job "$job" | grep -q ' PreemptTime=[0-9]'; then
        scontrol requeue "$job"
    fi
fi
exit $status
"""


def run_task(folder: str, listing: Path | None = None) -> NoReturn:
    """Run this task's rank of the run in `folder`. Jobs that release 0.1 queued call this."""
    received = signals.install_handlers()
    task = _Task(load_plan(Path(folder)), listing)
    plan = task.plan
    if not task.begin():
        sys.exit(Exit.OK if plan.run.load().state == "completed" else Exit.FAILED)
    status = wait_forwarding_signals(Ranks(plan, [task.place]), received)
    if status == Exit.STOPPED:
        if task.place.rank:
            sys.exit(Exit.OK)  # any other status would have rank 0 killed before it requeues
        task.after_stop(warned=signal.SIGUSR2 in received)
    elif status != Exit.OK:
        print(labelled("error", plan.run.load().error), file=sys.stderr)
    sys.exit(status)


class _Task:
    """One task of one attempt of a SLURM job."""

    def __init__(self, plan: Plan, listing: Path | None) -> None:
        self.listing = listing
        get = os.environ.get
        # Not SLURM_JOB_ID for a task of an array: the last task's is that of the whole array.
        array = get("SLURM_ARRAY_JOB_ID")
        self.job_id = (
            f"{array}_{get('SLURM_ARRAY_TASK_ID')}" if array else os.environ["SLURM_JOB_ID"]
        )
        self.restarts = int(get("SLURM_RESTART_COUNT", 0))
        # Once a resumed job has been requeued, a refusal no longer undoes the resume.
        self.plan = replace(
            plan, from_snapshot=True, resumed=None if self.restarts else plan.resumed
        )
        cap = plan.settings.cluster.max_requeues
        self.cap = MAX_REQUEUES if cap is None else cap
        rank, size, local_rank = (
            int(os.environ[f"SLURM_{name}"]) for name in ("PROCID", "STEP_NUM_TASKS", "LOCALID")
        )
        self.place = Place(f"{self.job_id}.{self.restarts}", rank, size, local_rank, plan.devices)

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
                    record.attempt, record.state, record.reason = self.place.attempt, "queued", None
                    record.clear_error()
                    record.restarts += bool(self.restarts)
        return record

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
        elif self.restarts > self.cap:
            self.plan.run.end("failed", error=self._cap_message())
        elif self.place.size != self.plan.world_size:
            self.plan.run.end(
                "failed",
                error=f"srun started {self.place.size} tasks, but hardware.nodes and "
                f"hardware.devices make {self.plan.world_size}.\nCheck cluster.srun_args.",
            )
        else:
            return True
        return False

    def after_stop(self, warned: bool) -> None:
        """The run has saved. Requeue it, unless it was a person who stopped it."""
        run, job = self.plan.run, queue.details(self.job_id)
        preempted = job.get("PreemptTime", "None") != "None"
        out_of_time = job.get("Reason") == "TimeLimit"
        still_running = job.get("JobState", "RUNNING") == "RUNNING"
        if run.load().state != "stopped":
            return
        if not job and self.listing and self.restarts < self.cap:
            self._leave_to_script(self.listing, warned)
        elif int(job.get("Restarts", 0)) > self.restarts:
            run.update(state="queued", reason="SLURM has requeued it")
        elif not (still_running or preempted or out_of_time):
            run.update(**{"reason": ENDED_BY_WARNING} if warned else {"state": "cancelled"})
        elif not (warned or preempted or out_of_time):
            run.update(reason="it was sent a signal to stop")
        elif self.restarts >= self.cap:
            run.update(reason=self._cap_message())
        else:
            # Recorded first, since the requeue may kill this process.
            run.update(state="queued", reason="preempted" if preempted else "time limit")
            try:
                queue.requeue(self.job_id)
            except Failure as error:
                run.update(state="stopped", reason=str(error))

    def _leave_to_script(self, listing: Path, warned: bool) -> None:
        self.plan.run.update(reason="time limit" if warned else "it was sent a signal to stop")
        write_text(listing.with_name(f"{self.job_id}.stopped"), "warned" if warned else "signalled")

    def _cap_message(self) -> str:
        return f"it has used its cluster.max_requeues={self.cap}; `resume` submits it again."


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
