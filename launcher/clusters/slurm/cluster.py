import os
import shutil
import time
from pathlib import Path
from typing import Any

from launcher.base.errors import Refusal
from launcher.clusters import liveness
from launcher.clusters.base import Cluster
from launcher.clusters.slurm import queue
from launcher.clusters.slurm.request import Request
from launcher.plugins import build_plugin
from launcher.reports.display import Display, command_for
from launcher.runs.folder import RunFolder
from launcher.runs.plan import Plan

_LONGEST_PAUSE = 30.0  # between questions to the controller, which a whole site shares


class Slurm(Request, Cluster):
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
        if not plan.config["dry_run"] and not shutil.which("sbatch"):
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

    def launch(self, plans: list[Plan], folder: Path, display: Display) -> None:
        from launcher.clusters.slurm.submission import submit

        for line in submit(_with_requests(plans), folder):
            display.say(line)
        if self.wait:
            _follow([plan.run for plan in plans], folder, display)
        else:
            display.say(f"follow it: {command_for('status', folder)}")
            display.say(f"           {command_for('logs -f', plans[0].run.path)}")


def _with_requests(plans: list[Plan]) -> list[tuple[Plan, Request]]:
    return [(plan, build_plugin("cluster", plan.config["cluster"], Slurm)) for plan in plans]


def _follow(runs: list[RunFolder], folder: Path, display: Display) -> None:
    began = time.monotonic()
    try:
        while runs:
            time.sleep(min(_LONGEST_PAUSE, 0.5 + (time.monotonic() - began) / 60))
            records = liveness.observe(runs)
            for run, record in zip(runs, records, strict=True):
                display.show(run, record, over=not record["alive"])
            runs = [run for run, record in zip(runs, records, strict=True) if record["alive"]]
    except KeyboardInterrupt:
        display.say(f"the jobs go on; to end them: {command_for('cancel', folder)}")
        raise
