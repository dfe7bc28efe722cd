"""`cluster.after`: the state of the run or the sweep that a job waits for."""

import os
import time
from collections.abc import Callable
from functools import cache
from pathlib import Path

from launcher.base import signals
from launcher.base.errors import Refusal
from launcher.clusters import liveness
from launcher.records.plan import Plan
from launcher.records.record import Observed
from launcher.records.search import readable_search
from launcher.reports.display import Display, shown_path

_NOT_STARTED = "not started"
_MAX_POLL_SECONDS = 30.0  # a whole site shares SLURM's controller


def obstacle(after: str, look: Callable[[str], list[Observed]] = liveness.unfinished) -> str | None:
    """Why a job can never start after that folder, or None if it can, now or later."""
    try:
        return liveness.obstacle_among(after, look(after))
    except Refusal as error:
        return f"cluster.after: {str(error).partition(chr(10))[0]}"


def _look_at(after: str) -> tuple[str | None, bool]:
    """The `obstacle`, and whether something still works on that folder. It asks SLURM once."""
    look, search = cache(liveness.unfinished), readable_search(Path(after))
    is_searching = bool(search and search.is_running(Path(after)))
    reason = obstacle(after, look)
    return reason, not reason and (is_searching or bool(look(after)))


def wait_here(plans: list[Plan], display: Display) -> list[Plan]:
    """Wait for each plan's `cluster.after`. Returns those that may start, and ends the others."""
    for after in dict.fromkeys(filter(None, (plan.settings.cluster.after for plan in plans))):
        waiting = [plan for plan in plans if plan.settings.cluster.after == after]
        if reason := _wait(after, waiting, display):
            plans = [plan for plan in plans if plan.settings.cluster.after != after]
            for plan in waiting:
                plan.run.end("stopped" if reason == _NOT_STARTED else "cancelled", reason=reason)
                display.show(plan.run, plan.run.load(), over=True)
    return plans


def _wait(after: str, plans: list[Plan], display: Display) -> str | None:
    """Returns why the plans are not to start."""
    began = time.monotonic()
    with signals.handling(lambda: None) as received:
        reason, is_pending = _look_at(after)
        while is_pending:
            if plans[0].run.load().reason is None:
                display.say(f"waiting for {shown_path(Path(after))}")
                for plan in plans:
                    plan.run.update(reason=f"it waits for {after}")
            look_at = time.monotonic() + min(
                _MAX_POLL_SECONDS, 0.3 + (time.monotonic() - began) / 60
            )
            while time.monotonic() < look_at:
                time.sleep(0.1)
                if received or not any(plan.run.load().is_active for plan in plans):
                    return _NOT_STARTED
            reason, is_pending = _look_at(after)
    for plan in plans:
        plan.run.update(reason=None)
    return reason


def is_result(plan: Plan, value: object) -> bool:
    """Whether a config value is a path that a run which this job waits for has yet to fill."""
    if not ((after := plan.settings.cluster.after) and isinstance(value, str)):
        return False
    path = Path(os.path.abspath(os.path.expanduser(value)))  # noqa: PTH100, PTH111 (of any text)
    return any(map(path.is_relative_to, _awaited_folders(after)))


@cache
def unfinished_at_planning(after: str) -> list[Observed]:
    """As one command sees it, so that a sweep does not ask SLURM once for each job."""
    return liveness.unfinished(after)


def _awaited_folders(after: str | None) -> list[str]:
    """That folder, the one that it waits for in turn, and so on."""
    folders: list[str] = []
    while after and after not in folders and (records := unfinished_at_planning(after)):
        folders.append(after)
        after = records[0].after
    return folders
