"""Group plans into job arrays, and hand them to submitit."""

import os
import shlex
import shutil
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import submitit
from submitit.core.utils import FailedJobError, FailedSubmissionError

from launcher.base.errors import Refusal
from launcher.clusters.slurm import queue
from launcher.clusters.slurm.request import Request
from launcher.clusters.slurm.task import run_task
from launcher.clusters.snapshot import import_paths, take_snapshot
from launcher.runs.plan import Plan

# sbatch lets these variables overrule the script. Most are named after their option.
_VARIABLES = {"time": "TIMELIMIT", "mem": "MEM_PER_NODE", "requeue": "NO_REQUEUE"}


class _Executor(submitit.SlurmExecutor):
    """submitit's executor, which can also show its script without submitting it."""

    def script(self) -> str:
        return self._make_submission_file_text(self._submitit_command_str, "")

    @classmethod
    def affinity(cls) -> int:
        return 1  # so that a script can be shown where SLURM is not installed


@dataclass
class Array:
    """The jobs that one sbatch call submits: they all have the same request."""

    plans: list[Plan]
    request: Request
    folder: Path
    snapshot: Path

    def _executor(self) -> _Executor:
        plan, request = self.plans[0], self.request
        paths = import_paths(Path(plan.cwd), self.snapshot)
        executor = _Executor(self.folder / "slurm", python=request.command())
        options = request.options(plan)
        parameters: dict[str, Any] = {
            "nodes": options.pop("nodes"),
            **dict.fromkeys(("time", "wckey", "job_name")),  # or submitit adds its own defaults
            "additional_parameters": options,
            "array_parallelism": request.array_throttle or len(self.plans),
            "stderr_to_stdout": True,
            "setup": [
                f"cd {shlex.quote(plan.cwd)}",
                *request.setup_lines(),
                f"export PYTHONPATH={shlex.quote(os.pathsep.join(map(str, paths)))}"
                '"${PYTHONPATH:+:$PYTHONPATH}"',
                f"cd {shlex.quote(str(paths[0]))}",  # Python looks here first
            ],
            "srun_args": [
                "--kill-on-bad-exit=1",  # or a job whose rank has died can stay RUNNING
                f"--cpus-per-task={request.cpus(plan)}",  # srun does not always inherit it
                *request.srun_arguments(),
            ],
        }
        executor.update_parameters(**parameters)
        return executor

    def script(self) -> str:
        executor = self._executor()
        if len(self.plans) > 1:
            executor.parameters["map_count"] = len(self.plans)
        return executor.script()

    def submit(self) -> list[str]:
        with _environment_for(self.request.options(self.plans[0])):
            jobs = self._executor().map_array(run_task, [plan.folder for plan in self.plans])
        return [job.job_id for job in jobs]


def arrays(jobs: list[tuple[Plan, Request]], folder: Path) -> list[Array]:
    """One for each distinct request, split where the site's limit says."""
    taken = len(list((folder / ".launcher").glob("code-*")))
    snapshot = folder / ".launcher" / f"code-{taken + 1}"
    alike = defaultdict(list)
    for plan, request in jobs:
        alike[repr((request, request.options(plan), plan.cwd))].append((plan, request))
    limit = queue.array_limit()
    return [
        Array([plan for plan, _ in group[start : start + limit]], group[0][1], folder, snapshot)
        for group in alike.values()
        for start in range(0, len(group), limit)
    ]


def submit(jobs: list[tuple[Plan, Request]], folder: Path) -> list[str]:
    """Submit all the plans or none. Returns one line for each array."""
    batches = arrays(jobs, folder)
    snapshot = batches[0].snapshot
    submitted: list[str] = []
    lines = []
    try:
        take_snapshot(Path(jobs[0][0].cwd), snapshot)
        for array in batches:
            ids = array.submit()
            submitted += ids
            for plan, job_id in zip(array.plans, ids, strict=True):
                plan.run.update(job_id=job_id, owner=None, slurm_logs=_logs(folder, plan))
            what = f"job {ids[0]}" if len(ids) == 1 else f"jobs {ids[0]} to {ids[-1]}"
            lines.append(f"submitted {what}")
    except BaseException as error:
        if submitted:
            queue.cancel(submitted)
        else:
            shutil.rmtree(snapshot, ignore_errors=True)
        refused = isinstance(error, FailedJobError | FailedSubmissionError)
        message = f"sbatch refused the job:\n{str(error).strip()}" if refused else str(error)
        for plan, _ in jobs:
            state = plan.resumed.state if plan.resumed else "failed"
            plan.run.end(state, error=message or "the submission was interrupted.", refused=True)
        if refused:
            raise Refusal(message) from None
        raise
    return lines


def _logs(folder: Path, plan: Plan) -> str:
    return os.path.relpath(folder / "slurm", plan.folder)


@contextmanager
def _environment_for(options: dict[str, Any]) -> Iterator[None]:
    """Without the ids of a job that this command may be running in, and without SBATCH_* rivals."""
    rivals = [f"SBATCH_{_VARIABLES.get(name, name.upper())}" for name in options]
    where = {k: v for k, v in os.environ.items() if k in ("SLURM_CONF", "SLURM_CONF_SERVER")}
    with submitit.helpers.clean_env(extra_names=rivals):
        os.environ.update(where)
        yield
