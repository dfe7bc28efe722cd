"""Query and control SLURM jobs, through squeue, sacct, scontrol and scancel."""

import os
import re
import subprocess
from collections.abc import Iterable
from dataclasses import dataclass

from launcher.base.errors import Failure

_ENDED = (
    *("COMPLETED", "CANCELLED", "FAILED", "TIMEOUT", "NODE_FAIL", "PREEMPTED"),
    *("OUT_OF_MEMORY", "BOOT_FAIL", "DEADLINE", "REVOKED"),
)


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
        return self.state.startswith(("PENDING", "REQUEUE", "CONFIGURING", "EXPEDITING"))


Jobs = dict[str, Job]


def ask(*command: str, cluster: str | None = None) -> subprocess.CompletedProcess[str]:
    """Run a SLURM command. If it is missing or times out, the result has status 1 and the error."""
    if cluster:
        command = (command[0], f"--clusters={cluster}", *command[1:])
    # A user's SQUEUE_STATES or SINFO_PARTITION would hide what is asked for.
    hidden = ("SQUEUE_", "SINFO_", "SACCT_", "SCANCEL_")
    environment = {k: v for k, v in os.environ.items() if not k.startswith(hidden)}
    environment["SLURM_BITSTR_LEN"] = "0"  # or a long list of tasks is cut short
    try:
        return subprocess.run(
            command, capture_output=True, text=True, errors="replace", env=environment, timeout=120
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return subprocess.CompletedProcess(command, 1, "", str(error))


def _arrays(job_ids: Iterable[str]) -> str:
    return ",".join(sorted({job_id.partition("_")[0] for job_id in job_ids}))


def in_queue(job_ids: list[str], cluster: str | None) -> Jobs | None:
    """The jobs that the controller still knows; None if it cannot be asked."""
    options = ("-h", "-r", "-t", "all", "-o", "%i|%T|%r")
    result = ask("squeue", *options, "-j", _arrays(job_ids), cluster=cluster)
    if result.returncode:
        return {} if "Invalid job id" in result.stderr else None
    rows = [line.split("|", 2) for line in result.stdout.splitlines() if line.count("|") >= 2]
    return {job_id: Job(state, None if why == "None" else why) for job_id, state, why in rows}


def find_by_script(name: str, clusters: str | None) -> tuple[str, str | None] | None:
    """The id and the cluster of the user's job whose batch script has `name` in its path."""
    for cluster in clusters.split(",") if clusters else [None]:
        options = ("-h", "-t", "all", "-u", str(os.getuid()), "-o", "%F|%o")
        for line in ask("squeue", *options, cluster=cluster).stdout.splitlines():
            if name in line:
                return line.partition("|")[0], cluster
    return None


def in_history(job_ids: list[str], cluster: str | None) -> Jobs:
    """How jobs ended, according to sacct. Empty if the site has no accounting."""
    options = ("-n", "-X", "-P", "-o", "JobID,State")
    result = ask("sacct", *options, "-j", _arrays(job_ids), cluster=cluster)
    rows = re.findall(r"(?m)^(\S+)\|(\w+)", result.stdout)
    return {job_id: Job(state) for ids, state in rows for job_id in _tasks(ids)}


def _tasks(ids: str) -> list[str]:
    """Tasks of an array that never started share a row, as in `12_[0-2,6-10:2%3]`."""
    if not (found := re.fullmatch(r"(\d+)_\[([\d,:-]+)(%\d+)?\]", ids)):
        return [ids]
    return [
        f"{found[1]}_{task}"
        for first, last, step in re.findall(r"(\d+)(?:-(\d+))?(?::(\d+))?", found[2])
        for task in range(int(first), int(last or first) + 1, int(step or 1))
    ]


def details(job_id: str) -> dict[str, str]:
    """The fields of `scontrol show job`. Empty if that fails."""
    found = re.findall(r"(?m)(?:^|\s)(\w+)=(\S*)", ask("scontrol", "show", "job", job_id).stdout)
    return dict(reversed(found))  # the first of each: the comment, further down, is the user's text


def down_nodes(nodes: list[str]) -> list[str]:
    """Those of the nodes that have failed. Empty if SLURM cannot be asked."""
    if not nodes:
        return []
    found = ask("sinfo", "--all", "-h", "-N", "-t", "down,fail", "-n", ",".join(nodes), "-o", "%N")
    return [node for node in nodes if node in found.stdout.split()]


def nodes_of(partition: str, exclude: str | None) -> set[str] | None:
    """A partition's nodes, apart from a list such as `n[1-4]`. None if SLURM cannot be asked."""
    found = ask("sinfo", "--all", "-h", "-N", "-p", partition, "-o", "%N")
    excluded = ask("scontrol", "show", "hostnames", exclude).stdout.split() if exclude else []
    return None if found.returncode else set(found.stdout.split()).difference(excluded)


def requeue(job_id: str) -> None:
    _run_checked("scontrol", "requeue", job_id)


def cancel(job_ids: list[str], cluster: str | None) -> None:
    _run_checked("scancel", "--quiet", *job_ids, cluster=cluster)


def _run_checked(*command: str, cluster: str | None = None) -> None:
    if (result := ask(*command, cluster=cluster)).returncode:
        raise Failure(f"{command[0]} failed: {result.stderr.strip()}")
