"""Account in run.json for the allocation's time: what went into steps, and what incidents cost."""

import time
from contextlib import suppress

from launcher.checkpoints import manifest
from launcher.clusters.diagnosis import Diagnosis
from launcher.distributed.status import Activity, RankStatus
from launcher.records.folder import RunFolder
from launcher.records.incidents import Incident
from launcher.records.record import Record, now

_UPDATE_SECONDS = 10.0


class Ledger:
    """Kept by rank 0's supervisor, which outlives that rank.

    While it `is_recovering`, the time until the next step counts towards the last incident.
    """

    def __init__(self, run: RunFolder, is_recovering: bool) -> None:
        self._run, self._is_recovering = run, is_recovering
        self._updated_at, self._counted = time.time(), 0.0

    def begin_attempt(self, is_recovering: bool) -> None:
        self._is_recovering, self._counted = is_recovering, 0.0

    def update(self, first: RankStatus, *, at_once: bool = False) -> None:
        """Bring the record up to date with rank 0's status, every so often."""
        moment, has_started = time.time(), first.activity != Activity.STARTING
        has_recovered = self._is_recovering and has_started
        if not (at_once or has_recovered or moment > self._updated_at + _UPDATE_SECONDS):
            return
        seconds, total = moment - self._updated_at, first.step_seconds
        stepped = total - self._counted
        # A frozen rank may hold the lock, and its supervisor must go on watching it.
        with suppress(OSError), self._run.editing(patience=10 if at_once else 0) as record:
            record.allocated_seconds = round(record.allocated_seconds + seconds, 3)
            record.step_seconds = round(record.step_seconds + stepped, 3)
            record.has_trained |= first.steps_taken > 0
            if self._is_recovering and record.incidents:
                last = record.incidents[-1]
                last["lost_seconds"] = round(last["lost_seconds"] + seconds - stepped, 3)
            self._updated_at, self._counted = moment, total
            self._is_recovering &= not has_started


def add_incident(run: RunFolder, record: Record, diagnosis: Diagnosis) -> Incident:
    """Add an incident to a record that is being edited. Its action is "end" until that is set."""
    saved = manifest.newest_step(run.checkpoints) or record.first_step or 0
    started = [each for each in diagnosis.reports if each.during != "starting"]
    if furthest := max(started, key=lambda each: each.step, default=None):
        finished, mean = furthest.step, furthest.mean_step_seconds
        idle = max(0.0, time.time() - furthest.stepped_at) if furthest.stepped_at else 0.0
    else:
        finished = saved if diagnosis.reports else max(saved, record.step)
        mean, idle = record.step_seconds / max(1, record.step), 0.0
    witness = diagnosis.culprit or furthest or next(iter(diagnosis.reports), None)
    during = witness.during.replace("_", " ") if witness else "between steps"
    step = witness.step if witness and during != "starting" else finished
    lost_steps = max(0, finished - saved)
    record.step_seconds = round(max(0.0, record.step_seconds - lost_steps * mean), 3)
    record.incidents.append(
        Incident(
            step=step + (during == "training"),
            cause=diagnosis.summary,
            kind=diagnosis.fault.kind,
            node=",".join(diagnosis.nodes) or None,
            rank=diagnosis.culprit.rank if diagnosis.culprit else None,
            during=during,
            action="end",
            saved_step=saved,
            lost_steps=lost_steps,
            lost_seconds=round(idle + lost_steps * mean, 3),
            time=now(),
        )
    )
    return record.incidents[-1]
