"""What has really become of runs. A record cannot say that its own process has died."""

import os
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from launcher.base.files import is_locked, locked
from launcher.clusters.slurm import queue
from launcher.runs.folder import ACTIVE, Record, RunFolder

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
    if not record.get("owner"):
        return False
    held = is_locked(run.path / record["owner"])
    if held is None:
        return time.time() - run.record.stat().st_mtime < _SILENCE_WITHOUT_LOCKS
    return held


def observe(runs: list[RunFolder]) -> list[Record]:
    """The runs' records, put right where they are behind. Nothing is written.

    Each gains `alive`: whether a process or a SLURM job may still change it.
    """
    records = [run.read() for run in runs]
    asked = [r["job_id"] for r in records if is_submitted(r) and r["state"] != "completed"]
    jobs = queue.in_queue(asked) if asked else {}
    for position, (run, record) in enumerate(zip(runs, records, strict=True)):
        record["alive"] = False
        if record["state"] == "completed":
            continue
        if is_submitted(record) and jobs is None:
            if record["state"] in ACTIVE:
                record.update(state="unknown", reason="SLURM cannot be asked from here", alive=True)
            continue
        job = jobs.get(record["job_id"]) if jobs and is_submitted(record) else None
        if job and job.is_active:
            record["alive"] = True
            if job.is_waiting:
                record.update(state="queued", reason=job.reason, error=None, traceback=None)
        elif record["state"] in ACTIVE:
            if not is_submitted(record) and is_owned(run, record):
                record["alive"] = True
            else:  # it may have ended in good order just after it was read
                records[position] = {**run.read(), "alive": False}
    _explain_deaths(records, jobs or {})
    return records


def is_submitted(record: Record) -> bool:
    return bool(record.get("job_id")) and not record.get("owner")


def _explain_deaths(records: list[Record], jobs: dict[str, queue.Job]) -> None:
    dead = [record for record in records if record["state"] in ACTIVE and not record["alive"]]
    forgotten = [r["job_id"] for r in dead if is_submitted(r) and r["job_id"] not in jobs]
    jobs = {**jobs, **(queue.in_history(forgotten) if forgotten else {})}
    for record in dead:
        job = jobs.get(record["job_id"]) if is_submitted(record) else None
        if record.get("cancel_requested") or (job and job.state == "CANCELLED"):
            record.update(state="cancelled", reason=None)
        elif is_submitted(record):
            ending = f"ended as {job.state}" if job else "has left the queue"
            error = f"SLURM job {record['job_id']} {ending}, and the run recorded no result."
            record.update(state="failed", error=error, reason=None)
        else:
            error = "its launcher was killed before the run could record a result."
            record.update(state="failed", error=error, reason=None)
