"""A run's incidents, and the rules that say from them whether it may go on."""

from collections.abc import Sequence
from datetime import datetime, timedelta
from itertools import pairwise, takewhile
from typing import Literal, TypedDict

KINDS = ("killed", "crashed", "device", "memory", "hang", "node", "collective", "interruption")
"""In the order in which they explain one another: a kill makes the others' collectives fail."""

Action = Literal["restart", "requeue", "end"]

_BAD_NODE_WITHIN = timedelta(hours=1)
_FAULTS_OF_BAD_NODE = {"device": 2, "killed": 3, "crashed": 3, "hang": 3}


class Incident(TypedDict):
    """An entry of `incidents` in run.json: one interruption, what was done, and what it cost."""

    step: int  # that was under way, or had just been completed if `during` is not "training"
    cause: str
    kind: str
    node: str | None
    rank: int | None
    during: str
    action: Action
    saved_step: int  # that the run goes on from
    lost_steps: int  # that had been completed, and must be taken again
    lost_seconds: float  # those steps, the unfinished one and the restart, but no time in a queue
    time: str


def _since_last_end(incidents: Sequence[Incident]) -> list[Incident]:
    """A user's resume wipes the slate clean. The last entry is the one to decide on."""
    earlier = takewhile(lambda each: each["action"] != "end", reversed(incidents[:-1]))
    return [*reversed(list(earlier)), incidents[-1]]


def _without_progress(incidents: Sequence[Incident]) -> list[Incident]:
    """The incidents since the run last reached a new step or saved one, the newest excepted."""
    chain = _since_last_end(incidents)
    stuck: list[Incident] = []
    furthest = 0
    for before, after in pairwise(chain):
        furthest = max(furthest, before["saved_step"] + before["lost_steps"])
        has_saved = after["saved_step"] > before["saved_step"]
        is_further = after["saved_step"] + after["lost_steps"] > furthest
        stuck = [] if has_saved or is_further else [*stuck, before]
    return stuck


def fruitless(incidents: Sequence[Incident], action: Action) -> int:
    """How many restarts or requeues in a row, before the last incident, brought no new step."""
    return sum(each["action"] == action for each in _without_progress(incidents))


def has_returned(incidents: Sequence[Incident]) -> bool:
    """Whether the last fault has come before at the same point, which the run has never passed."""
    *earlier, last = _since_last_end(incidents)
    # Before its first step a run has no position, and only the rank tells two faults apart.
    keys = ("step", "kind", "during", *("rank",) * (last["during"] == "starting"))
    not_further = takewhile(lambda each: each["step"] <= last["step"], reversed(earlier))
    return last["kind"] not in ("node", "interruption") and any(
        all(each.get(key) == last.get(key) for key in keys) for each in not_further
    )


def is_on_bad_node(incidents: Sequence[Incident]) -> bool:
    """Whether the last fault's node has failed, or has had all of the run's latest faults."""
    last = incidents[-1]
    if last["node"] is None or (needed := _FAULTS_OF_BAD_NODE.get(last["kind"])) is None:
        return last["kind"] == "node"
    since = datetime.fromisoformat(last["time"]) - _BAD_NODE_WITHIN
    latest = [each for each in _since_last_end(incidents) if each["kind"] != "interruption"]
    return len(latest) >= needed and all(
        each["node"] == last["node"] and datetime.fromisoformat(each["time"]) > since
        for each in latest[-needed:]
    )
