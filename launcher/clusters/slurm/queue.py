"""Questions to SLURM, and orders."""

import os
import re
import subprocess
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache

from launcher.base.errors import Failure

_ENDED = (
    *("COMPLETED", "CANCELLED", "FAILED", "TIMEOUT", "NODE_FAIL", "PREEMPTED"),
    *("OUT_OF_MEMORY", "BOOT_FAIL", "DEADLINE", "REVOKED"),
)
_DEFAULT_ARRAY_SIZE = 1001


@dataclass(frozen=True)
class Job:
    """A job's state in SLURM's own words."""

    state: str
    reason: str | None = None

    @property
    def is_active(self) -> bool:
        return self.state not in _ENDED

    @property
    def is_waiting(self) -> bool:
        return self.state.startswith(("PENDING", "REQUEUE", "CONFIGURING"))


def _run(*command: str) -> subprocess.CompletedProcess[str]:
    # A user's SQUEUE_STATES or SINFO_PARTITION would hide what is asked for.
    hidden = ("SQUEUE_", "SINFO_", "SACCT_", "SCANCEL_")
    environment = {k: v for k, v in os.environ.items() if not k.startswith(hidden)}
    try:
        return subprocess.run(
            command, capture_output=True, text=True, errors="replace", env=environment, timeout=120
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return subprocess.CompletedProcess(command, 1, "", str(error))


def _arrays(job_ids: Iterable[str]) -> str:
    return ",".join(sorted({job_id.partition("_")[0] for job_id in job_ids}))


def in_queue(job_ids: list[str]) -> dict[str, Job] | None:
    """The jobs that the controller still knows; None if it cannot be asked."""
    result = _run("squeue", "-h", "-r", "-t", "all", "-o", "%i|%T|%r", "-j", _arrays(job_ids))
    if result.returncode:
        return {} if "Invalid job id" in result.stderr else None
    rows = [line.split("|", 2) for line in result.stdout.splitlines() if line.count("|") >= 2]
    return {job_id: Job(state, None if why == "None" else why) for job_id, state, why in rows}


def in_history(job_ids: list[str]) -> dict[str, Job]:
    """How jobs ended, where the site keeps accounts."""
    result = _run("sacct", "-n", "-X", "-P", "-o", "JobID,State", "-j", _arrays(job_ids))
    return {job_id: Job(state) for job_id, state in re.findall(r"(?m)^(\S+)\|(\w+)", result.stdout)}


def details(job_id: str) -> dict[str, str]:
    found = re.findall(r"(?m)(?:^|\s)(\w+)=(\S*)", _run("scontrol", "show", "job", job_id).stdout)
    return dict(reversed(found))  # the first of each: the comment, further down, is the user's text


def requeue(job_id: str) -> None:
    _order("scontrol", "requeue", job_id)


def cancel(job_ids: list[str]) -> None:
    _order("scancel", "--quiet", *job_ids)


def _order(*command: str) -> None:
    if (result := _run(*command)).returncode:
        raise Failure(f"{command[0]} failed: {result.stderr.strip()}")


@cache
def has_gpus(partitions: str | None) -> bool:
    """Whether these partitions, or the default one, have any."""
    rows = [line.partition("|") for line in _run("sinfo", "-h", "-o", "%P|%G").stdout.splitlines()]
    wanted = partitions.split(",") if partitions else None
    return any(
        re.search(r"\bgpu\b", resources)
        for name, _, resources in rows
        if (name.rstrip("*") in wanted if wanted else name.endswith("*"))
    )


@cache
def array_limit() -> int:
    config = _run("scontrol", "show", "config").stdout
    sizes = re.findall(r"(?:MaxArraySize\s*=\s*|max_array_tasks=)(\d+)", config)
    return max(1, min(map(int, sizes), default=_DEFAULT_ARRAY_SIZE))
