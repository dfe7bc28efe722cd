"""What has really become of runs. A record cannot say that its own process has died."""

import os
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from launcher.base.files import is_locked, locked
from launcher.clusters.slurm import queue
from launcher.runs.folder import RunFolder
from launcher.runs.record import Observed, Record

_SILENCE_WITHOUT_LOCKS = 600


@contextmanager
def ownership(folder: Path) -> Iterator[Path]:
    """A lock that lasts as long as this command. A run that names it is alive while it is held."""
    path = folder / ".launcher" / f"owner-{uuid.uuid4().hex[:12]}.lock"
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with locked(path, patience=1):
            yield path
    finally:
        path.unlink(missing_ok=True)


def owner_name(owner: Path, run: RunFolder) -> str:
    return os.path.relpath(owner, run.path)


def is_owned(run: RunFolder, record: Record) -> bool:
    if not record.owner:
        return False
    held = is_locked(run.path / record.owner)
    if held is None:
        return time.time() - run.record.stat().st_mtime < _SILENCE_WITHOUT_LOCKS
    return held


def observe(runs: list[RunFolder]) -> list[Observed]:
    """The runs' records, corrected where they are out of date. Nothing is written."""
    records = [Observed.from_json(run.read()) for run in runs]
    asked = [str(r.job_id) for r in records if r.is_submitted and r.state != "completed"]
    jobs = queue.in_queue(asked) if asked else {}
    for position, (run, record) in enumerate(zip(runs, records, strict=True)):
        if record.state == "completed":
            continue
        if record.is_submitted and jobs is None:
            if record.is_active:
                record.state, record.reason = "unknown", "SLURM cannot be asked from here"
                record.alive = True
            continue
        job = jobs.get(str(record.job_id)) if jobs and record.is_submitted else None
        if job and job.is_active:
            record.alive = True
            if job.is_waiting:
                record.state, record.reason = "queued", job.reason
                record.error = record.traceback = None
        elif record.is_active:
            if not record.is_submitted and is_owned(run, record):
                record.alive = True
            else:  # it may have ended in good order just after it was read
                records[position] = Observed.from_json(run.read())
    _explain_deaths([r for r in records if r.is_active and not r.alive], jobs or {})
    return records


def _explain_deaths(dead: list[Observed], jobs: dict[str, queue.Job]) -> None:
    forgotten = [str(r.job_id) for r in dead if r.is_submitted and r.job_id not in jobs]
    jobs = {**jobs, **(queue.in_history(forgotten) if forgotten else {})}
    for record in dead:
        job = jobs.get(str(record.job_id)) if record.is_submitted else None
        record.state, record.reason = "failed", None
        if record.cancel_requested or (job and job.state == "CANCELLED"):
            record.state = "cancelled"
        elif record.is_submitted:
            ending = f"ended as {job.state}" if job else "has left the queue"
            record.error = f"SLURM job {record.job_id} {ending}, and the run recorded no result."
        else:
            record.error = "its launcher was killed before the run could record a result."
