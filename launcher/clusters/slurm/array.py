"""One job array: its batch script, which submitit writes, and the call of sbatch."""

import os
import re
import shlex
import time
import uuid
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import submitit
from submitit.core.utils import FailedJobError, FailedSubmissionError

from launcher.base.errors import Failure, Refusal
from launcher.base.files import write_json
from launcher.clusters.slurm import queue, script, site
from launcher.clusters.slurm.request import Request
from launcher.records.code import TASK_SCRIPT
from launcher.records.plan import Plan

_NO_ANSWER = re.compile(
    r"(?i)socket timed out|unable to contact|zero bytes|make sense of sbatch"
    r"|connection (refused|reset|timed out)|communication \w+ failure"
)
_OVER_LIMIT = re.compile(r"(Max|Grp)Submit")
_RETRY_DELAYS = (1, 2, 4)  # seconds between searches for a job that sbatch got no answer about


class OverSubmitLimit(Refusal):
    """The site's limit on this user's queued jobs has been reached."""


class NoAnswer(Failure):
    """sbatch gave up on the controller, which may still accept the job."""


class _Executor(submitit.SlurmExecutor):
    """submitit's executor, for a command of ours in place of a pickled call.

    submitit puts a pickle in place only once sbatch has answered, so a job that was accepted
    without an answer could not run.
    """

    script_id = ""  # part of the path of the script that was last submitted
    answer = ""
    is_private = False  # whether the script has values from the environment

    def script(self, command: str) -> str:
        return self._make_submission_file_text(command, "")

    def submit_command(self, command: str) -> str:
        return self._submit_command(command).job_id

    def _make_submission_file_text(self, command: str, uid: str) -> str:
        self.script_id = uid
        if self.is_private and uid:  # submitit has opened this file, which is still empty
            (self.folder / f".submission_file_{uid}.sh").chmod(0o600)
        return super()._make_submission_file_text(command, uid)

    def _get_job_id_from_submission_command(self, string: Any) -> str:  # type: ignore[override]
        self.answer = str(string)
        return super()._get_job_id_from_submission_command(string)

    def _num_tasks(self) -> int:
        return 1  # submitit would take a range of nodes for a number

    @classmethod
    def affinity(cls) -> int:
        return 1  # so that a script can be shown where SLURM is not installed


@dataclass
class Array:
    """The jobs that one sbatch call submits: they all have the same request.

    Each task of the array runs one of the `packs`, which without `cluster.pack` are single jobs.
    """

    packs: list[list[Plan]]
    request: Request
    folder: Path  # for the script and what it prints
    import_paths: list[Path]
    name: str = field(default_factory=lambda: uuid.uuid4().hex[:12], init=False)

    @property
    def plans(self) -> list[Plan]:
        return [plan for pack in self.packs for plan in pack]

    def halves(self) -> list["Array"]:
        middle = len(self.packs) // 2
        return [replace(self, packs=part) for part in (self.packs[:middle], self.packs[middle:])]

    def still_queued(self) -> "Array":
        """The array without the jobs that have been cancelled meanwhile."""
        packs = ([p for p in pack if p.run.load().state == "queued"] for pack in self.packs)
        return replace(self, packs=list(filter(None, packs)))

    def script(self) -> str:
        return self._executor().script(self._command())

    def submit(self) -> None:
        """Submit it, and record each job's id in its run."""
        self.folder.mkdir(exist_ok=True)
        folders = [[plan.folder for plan in pack] for pack in self.packs]
        write_json(self._listing, [each if each[1:] else each[0] for each in folders])
        # First, so that a job can run although its id never reaches us.
        for pack in self.packs:
            for plan in pack:
                relative = partial(os.path.relpath, start=plan.folder)
                others = [relative(other.folder) for other in pack if other is not plan]
                plan.run.update(submission=self.name, slurm_logs=relative(self.folder), pack=others)
        array_id, cluster = self._sbatch()
        for index, pack in enumerate(self.packs):
            job_id = f"{array_id}_{index}" if len(self.packs) > 1 else array_id
            for plan in pack:
                plan.run.update(job_id=job_id, slurm_cluster=cluster, owner=None)

    def _sbatch(self) -> tuple[str, str | None]:
        """The array's id, and its cluster if that is not the one that we are on."""
        executor, clusters = self._executor(), self.request.clusters()
        try:
            with site.environment_for_sbatch(self.request.options(self.plans[0])):
                array_id = executor.submit_command(self._command())
        except (FailedJobError, FailedSubmissionError) as error:
            message = str(error).strip()
        else:
            given = re.search(r" on cluster (\S+)", executor.answer)
            return array_id, given[1] if given else None
        if not _NO_ANSWER.search(message):
            self._listing.unlink()
            for path in self.folder.glob(f".*{executor.script_id}*"):
                path.unlink()
            kind = OverSubmitLimit if _OVER_LIMIT.search(message) else Refusal
            raise kind(f"sbatch refused the job:\n{message}")
        for pause in (0, *_RETRY_DELAYS):
            time.sleep(pause)
            if found := queue.find_by_script(executor.script_id, clusters):
                return found
        raise NoAnswer(
            f"sbatch got no answer, and the job cannot be seen in the queue:\n{message}\n"
            "If SLURM has accepted it after all, it will run. `resume` submits it again, and then "
            "only that job trains."
        )

    @property
    def _listing(self) -> Path:
        return self.folder / f"{self.name}.json"

    @property
    def _pack_size(self) -> int:
        return max(map(len, self.packs))

    def _command(self) -> str:
        plan, request = self.plans[0], self.request
        arguments = ["-u", str(self.import_paths[0] / TASK_SCRIPT), str(self._listing)]
        job = "%A_%a" if len(self.packs) > 1 else "%j"
        srun = [
            *("srun", "--unbuffered", "--output", str(self.folder / f"{job}_%t_log.out")),
            "--open-mode=append",
            "--kill-on-bad-exit=1",  # or a job whose task has died can stay RUNNING
            "--no-kill",  # so that losing a node gives the other tasks SIGTERM, and not SIGKILL
            f"--cpus-per-task={request.cpus(plan, self._pack_size)}",  # srun may not inherit it
            *request.srun_arguments(),
        ]
        command = f"{request.command()} {shlex.join(arguments)}"
        return script.commands(srun, command, plan.node_counts, plan.devices, request.exclude or "")

    def _executor(self) -> _Executor:
        plan, request, paths = self.plans[0], self.request, self.import_paths
        executor, options = _Executor(self.folder), request.options(plan, self._pack_size)
        parameters: dict[str, Any] = {
            "nodes": options.pop("nodes"),
            **dict.fromkeys(("time", "wckey", "job_name")),  # or submitit adds its own defaults
            "additional_parameters": options,
            "array_parallelism": request.array_throttle or len(self.packs),
            "stderr_to_stdout": True,
            "setup": [
                f"cd {shlex.quote(plan.cwd)}",
                *request.setup_lines(),
                f"export PYTHONPATH={shlex.quote(os.pathsep.join(map(str, paths)))}"
                '"${PYTHONPATH:+:$PYTHONPATH}"',
                f"export SUBMITIT_FOLDER={shlex.quote(str(self.folder))}",
                "export SLURM_EXPORT_ENV=ALL",  # or --export=NONE would keep those from the tasks
            ],
            "use_srun": False,  # the script calls it in a loop
        }
        executor.update_parameters(**parameters)
        executor.is_private = any(path[0] == "cluster" for path, _ in plan.private)
        if len(self.packs) > 1:
            executor.parameters["map_count"] = len(self.packs)
        return executor
