"""`debug=true`: one rank in the command's own process, where `breakpoint()` and an IDE work."""

import uuid
from pathlib import Path
from typing import Any

from launcher.base import signals
from launcher.base.notices import notice
from launcher.clusters.base import Cluster, JobEvents
from launcher.distributed.place import Place
from launcher.records.plan import Plan
from launcher.reports.display import Display
from launcher.worker.main import work

# Another process, or a watchdog, would be in the way of someone who steps through the code.
_IN_ONE_PROCESS = {"hardware.devices": 1, "hardware.nodes": 1, "train.workers": 0}


class InProcess(Cluster):
    """Runs a job's one rank in the command's process, in place of the configured cluster."""

    def check(self, plan: Plan) -> None:
        for key, value in _IN_ONE_PROCESS.items():
            section, _, name = key.partition(".")
            if plan.asked[section][name] not in (None, value):
                notice(f"debug=true runs with {key}={value}.")
        if plan.choices["cluster"] != "local":
            notice(f"debug=true runs on this machine, and not on {plan.choice('cluster')}.")

    def imposed(self) -> dict[str, Any]:
        return {**_IN_ONE_PROCESS, "train.timeout": None}

    def launch(self, plans: list[Plan], folder: Path, display: Display, events: JobEvents) -> None:
        (plan,) = plans
        events.starting(plan)
        with signals.handling(lambda: None):  # restores the command's signal handlers afterwards
            work(plan, Place(uuid.uuid4().hex))
        display.show(plan.run, record := plan.run.load(), over=True)
        events.ended(plan, record)
