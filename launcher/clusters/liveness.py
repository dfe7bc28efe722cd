"""Find the true state of runs, from locks and SLURM's queue.

A run's record still says "running" after its process has been killed, so it cannot be trusted
alone.
"""

import os
import time
import uuid
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

from launcher.base.errors import Refusal
from launcher.base.files import is_locked, locked
from launcher.clusters.slurm import queue
from launcher.records.folder import RunFolder
from launcher.records.outputs import find, is_sweep
from launcher.records.reading import DamagedFile
from launcher.records.record import Observed, Record

_STALE_SECONDS = 600


@contextmanager
def ownership(folder: Path) -> Iterator[Path]:
    """Hold a lock file while the command runs. A run whose `owner` is a held lock is alive."""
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
    """Whether the command that started a run is alive. Without locks, its record must be recent."""
    if not record.owner:
        return False
    held = is_locked(run.path / record.owner)
    if held is None:
        return time.time() - run.record.stat().st_mtime < _STALE_SECONDS
    return held


def observe(runs: list[RunFolder]) -> list[Observed]:
    """The runs' records, corrected where they are out of date. Nothing is written."""
    records = list(map(_read, runs))
    unfinished = [record for record in records if not record.is_finished]
    queues = {cluster: queue.in_queue(ids, cluster) for cluster, ids in job_ids(unfinished).items()}
    for position, (run, record) in enumerate(zip(runs, records, strict=True)):
        if record.is_finished:
            continue
        jobs = queues[record.slurm_cluster] if record.is_submitted else {}
        job = jobs.get(str(record.job_id)) if jobs else None
        is_in_queue = bool(job and job.is_active) and not record.has_left_pack
        if (record.is_active or is_in_queue) and (original := run.original()):
            record.job_id, record.error = None, None
            record.state, record.reason = "stopped", f"it is a copy of {original}"
        elif jobs is None:
            if record.is_active:
                record.state, record.reason = "unknown", "SLURM cannot be asked from here"
                record.alive = True
        elif job and is_in_queue:
            record.alive = True
            if job.is_waiting:
                record.state, record.reason = "queued", job.reason
                record.error = record.traceback = None
        elif record.is_active:
            if not record.is_submitted and is_owned(run, record):
                record.alive = True
            else:  # it may have ended in good order just after it was read
                records[position] = _read(run)
    pairs = zip(runs, records, strict=True)
    _explain_deaths({run: each for run, each in pairs if each.is_active and not each.alive}, queues)
    return records


def job_ids(records: Iterable[Record]) -> dict[str | None, list[str]]:
    """The ids of the submitted runs' jobs, by the cluster that has them."""
    ids = defaultdict(list)
    for record in records:
        if record.is_submitted:
            ids[record.slurm_cluster].append(str(record.job_id))
    return ids


def _read(run: RunFolder) -> Observed:
    try:
        return Observed.from_json(run.read())
    except DamagedFile as error:
        record = Observed(state="unknown", error=str(error), damaged=True)
    from launcher.records.stored import load_plan  # which would slow every `status` down

    with suppress(DamagedFile):
        plan = load_plan(run.path)
        vars(record).update(plan.headline(), overrides=plan.overrides)
    return record


def _explain_deaths(
    dead: dict[RunFolder, Observed], queues: dict[str | None, queue.Jobs | None]
) -> None:
    """Mark runs that died without recording a result as failed or cancelled, with the cause."""
    known: dict[str | None, queue.Jobs] = {}
    for cluster, ids in job_ids(dead.values()).items():
        jobs = queues.get(cluster) or {}
        forgotten = [job_id for job_id in ids if job_id not in jobs]
        known[cluster] = jobs | (queue.in_history(forgotten, cluster) if forgotten else {})
    reason_before = cache(_why_not_completed)
    for run, record in dead.items():
        job = known[record.slurm_cluster].get(str(record.job_id)) if record.is_submitted else None
        record.state, record.reason = "failed", None
        # The queue keeps no row for a cancelled task of an array that has never started.
        log = run.slurm_log(record)
        was_dropped = record.is_submitted and job is None and not (log is None or log.exists())
        if record.cancel_requested or was_dropped or (job and job.state == "CANCELLED"):
            record.state = "cancelled"
            if record.after and not (record.attempt or record.cancel_requested):
                cancelled = f"it was cancelled as it waited for cluster.after={record.after}"
                record.reason = reason_before(record.after) or cancelled
        elif record.is_submitted:
            ending = f"ended as {job.state}" if job else "has left the queue"
            record.error = f"SLURM job {record.job_id} {ending}, and the run recorded no result."
        else:
            record.error = "its launcher was killed before the run could record a result."


def unfinished(after: str) -> list[Observed]:
    """The records in that folder which have not completed. A search may have pruned trials."""
    folder, runs = find(after)
    done = ("completed", "pruned") if is_sweep(folder) else ("completed",)
    return [record for record in observe(runs) if record.state not in done]


def obstacle_among(after: str, records: list[Observed]) -> str | None:
    """Why a job can never start after that folder, given its `unfinished` records."""
    if not (ended := next((record for record in records if not record.alive), None)):
        return None
    cause = (ended.error or ended.reason or "").partition("\n")[0]
    return f"cluster.after={after} is {ended.state}" + f": {cause}" * bool(cause)


def _why_not_completed(after: str) -> str:
    with suppress(Refusal):
        return obstacle_among(after, unfinished(after)) or ""
    return ""
