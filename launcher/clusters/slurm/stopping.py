"""Find out why SLURM has stopped a job's runs, and have them go on unless a person has done it."""

from typing import Literal

from launcher.base.errors import Failure
from launcher.clusters.diagnosis import Diagnosis
from launcher.clusters.ledger import add_incident
from launcher.clusters.slurm import queue
from launcher.clusters.slurm.allocation import why_not_requeue
from launcher.clusters.slurm.attempt import REQUEUED, Attempt, interruption, node_failure
from launcher.clusters.slurm.script import Next
from launcher.records.incidents import Action

ENDED_BY_WARNING = (
    "the warning of the time limit has ended the job, which so cannot be requeued. A wrapper in "
    "cluster.container or cluster.python must `exec` Python."
)
Wish = Next | Literal["requeue now"] | None
_FOR_SCRIPT: tuple[Next, ...] = ("requeue", "again", "stopped")  # the first that any run wishes


def after_stop(stopped: list[tuple[Attempt, Diagnosis | None]], warned: bool) -> None:
    """On rank 0, for a job's stopped runs, each with any fault that came as it stopped.

    Every run is recorded before the job is requeued, since that may kill this process.
    """
    first = stopped[0][0]
    job = queue.details(first.job_id)  # empty in a container, which has no scontrol
    wishes = {attempt: _wish(attempt, fault, job, warned) for attempt, fault in stopped}
    if "requeue now" not in wishes.values():
        if wish := next((each for each in _FOR_SCRIPT if each in wishes.values()), None):
            first.notes.ask(wish)
        return
    try:
        queue.requeue(first.job_id)
    except Failure as error:
        for attempt in (each for each, wish in wishes.items() if wish == "requeue now"):
            _give_up(attempt, str(error))


def _wish(attempt: Attempt, fault: Diagnosis | None, job: dict[str, str], warned: bool) -> Wish:
    """Record what has stopped a run. Returns what the job must do for it."""
    run, reports = attempt.plan.run, fault.reports if fault else ()
    preempted = job.get("PreemptTime", "None") != "None"
    out_of_time = job.get("Reason") == "TimeLimit"
    is_requeued = int(job.get("Restarts", 0)) > attempt.requeues
    is_running = job.get("JobState", "RUNNING") == "RUNNING" and not is_requeued
    if (lost := queue.down_nodes(run.load().nodes)) and job.get("JobState") != "CANCELLED":
        goes_on = is_running and not warned and attempt.allocation.can_spare(len(lost))
        _go_on(attempt, node_failure(lost, reports), "restart" if goes_on else "requeue")
        # If the job is not running, SLURM or the guard is requeueing it.
        return "again" if goes_on else "requeue" if is_running else None
    if is_requeued:
        _go_on(attempt, interruption(REQUEUED, reports))
    elif not (is_running or preempted or out_of_time):
        run.update(**{"reason": ENDED_BY_WARNING} if warned else {"state": "cancelled"})
    elif warned or preempted or out_of_time:
        _go_on(attempt, interruption("preempted" if preempted else "time limit", reports))
        if problem := why_not_requeue(attempt.plan, run.load().incidents):
            _give_up(attempt, problem)
            return None
        # The script can also update the request, but it does not outlive the job.
        has_update = is_running and bool(attempt.plan.smaller or attempt.notes.excluded)
        return "requeue" if has_update or not job else "requeue now"
    elif fault:  # srun has sent the signal, because another task was killed
        return "again"
    else:
        run.update(reason="it was sent a signal to stop")
        return "stopped"
    return None


def _go_on(attempt: Attempt, diagnosis: Diagnosis, action: Action = "requeue") -> None:
    """Record an incident for the next attempt, which checks and sets its action."""
    with attempt.plan.run.editing() as record:
        add_incident(attempt.plan.run, record, diagnosis)["action"] = action
        record.state, record.reason = "queued", diagnosis.summary


def _give_up(attempt: Attempt, problem: str) -> None:
    with attempt.plan.run.editing() as record:
        record.state, record.reason = "stopped", problem
        record.incidents[-1]["action"] = "end"
    attempt.leave_pack()
