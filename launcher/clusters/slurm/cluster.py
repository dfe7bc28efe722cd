import os
import shutil
import time
from pathlib import Path
from typing import Any

from launcher.base.errors import Refusal
from launcher.clusters import liveness
from launcher.clusters.base import Cluster, JobEvents
from launcher.clusters.slurm import queue
from launcher.clusters.slurm.request import Request
from launcher.reports.display import Display, command_for
from launcher.runs.plan import Plan

_LONGEST_PAUSE = 30.0  # between questions to the controller, which a whole site shares


class Slurm(Request, Cluster):
    """Submits jobs to SLURM, and with `wait` follows them to their end."""

    runs_here = False

    def __init__(self, wait: bool = False, **request: Any) -> None:
        super().__init__(**request)
        self.wait = wait

    def check(self, plan: Plan) -> None:
        self.check_settings()
        if set(plan.folder) & set("%\\\n:"):
            raise Refusal(
                f"SLURM cannot write to {plan.folder}: it reads % and \\ in a path as patterns, "
                "and a colon would split PYTHONPATH.\n"
                "Choose another hydra.run.dir or hydra.sweep.dir."
            )
        if not plan.settings.dry_run and not shutil.which("sbatch"):
            raise Refusal(
                f"{plan.choice('cluster')} needs SLURM's sbatch, which is not on this machine.\n"
                "Run it on a login node, or add dry_run=true to see the batch script."
            )

    def hardware(self) -> str:
        partition = self.partition or os.environ.get("SBATCH_PARTITION")
        return "cuda" if self.gpu_type or self.mem_per_gpu or queue.has_gpus(partition) else "cpu"

    def check_resources(self, plan: Plan, devices_here: int | None) -> None:
        self.options(plan)

    def describe(self, plans: list[Plan], folder: Path) -> str:
        from launcher.clusters.slurm.submission import arrays

        return "\n".join(array.script() for array in arrays(_with_requests(plans), folder))

    def launch(self, plans: list[Plan], folder: Path, display: Display, events: JobEvents) -> None:
        from launcher.clusters.slurm.submission import submit

        for plan in plans:
            events.starting(plan)
        for line in submit(_with_requests(plans), folder):
            display.say(line)
        if self.wait:
            _follow(plans, folder, display, events)
        else:
            display.say(f"follow it: {command_for('status', folder)}")
            display.say(f"           {command_for('logs -f', plans[0].run.path)}")


def _with_requests(plans: list[Plan]) -> list[tuple[Plan, Request]]:
    return [(plan, plan.settings.cluster.build(Slurm)) for plan in plans]


def _follow(plans: list[Plan], folder: Path, display: Display, events: JobEvents) -> None:
    began = time.monotonic()
    try:
        while plans:
            time.sleep(min(_LONGEST_PAUSE, 0.5 + (time.monotonic() - began) / 60))
            seen = list(zip(plans, liveness.observe([plan.run for plan in plans]), strict=True))
            for plan, record in seen:
                display.show(plan.run, record, over=not record.alive)
                if not record.alive:
                    events.ended(plan, record)
            plans = [plan for plan, record in seen if record.alive]
    except KeyboardInterrupt:
        display.say(f"the jobs go on; to end them: {command_for('cancel', folder)}")
        raise
