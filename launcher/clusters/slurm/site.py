"""Discover a SLURM site's nodes and defaults, and handle the user's SBATCH_* variables."""

import os
import re
import shutil
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache, partial
from subprocess import CompletedProcess
from typing import Any, NamedTuple

from launcher.base.errors import Failure
from launcher.clusters.slurm.queue import ask

_DEFAULT_ARRAY_SIZE = 1001
_RETRY_DELAYS = (1, 2)  # seconds between queries to a controller that is busy

# sbatch lets a variable overrule the script. Most are named after their option.
_VARIABLES = {"time": "TIMELIMIT", "mem": "MEM_PER_NODE"}
_TAKEN_AS_KEYS = ("account", "partition", "qos", "reservation", "constraint", "time", "job_name")
MEMORY_KEYS = ("mem", "mem_per_cpu", "mem_per_gpu")
_WOULD_BREAK = re.compile(
    r"SBATCH_(ARRAY_INX|OUTPUT|ERROR|OPEN_MODE|SIGNAL|WAIT|(NO_)?REQUEUE|EXPORT|GRES|GPUS.*)"
)
_FINDS_SLURM = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT")


class Node(NamedTuple):
    """One kind of node in a partition."""

    cpus: int
    gpus: int
    number: int  # of such nodes


def nodes(partitions: str | None, clusters: str | None) -> list[Node]:
    """The node types of `partitions`, or of the default one. Raises `Failure` if sinfo fails."""
    result = _sinfo(clusters)
    if result.returncode:
        raise Failure(f"sinfo failed ({result.stderr.strip().partition(chr(10))[0]})")
    return parse_nodes(result.stdout, partitions)


@cache
def _sinfo(clusters: str | None) -> CompletedProcess[str]:
    """Failures are cached too, or each job of a sweep would query a busy controller again."""
    query = partial(ask, "sinfo", "--all", "--exact", "-h", "-o", "%P|%c|%D|%G", cluster=clusters)
    result = query()
    for pause in _RETRY_DELAYS:
        if result.returncode and shutil.which("sinfo"):
            time.sleep(pause)
            result = query()
    return result


def parse_nodes(listing: str, partitions: str | None) -> list[Node]:
    found = []
    for name, cpus, number, resources in re.findall(
        r"(?m)^(\S+?)\|(\d+)\+?\|(\d+)\|(.*)$", listing
    ):
        if name.rstrip("*") in partitions.split(",") if partitions else name.endswith("*"):
            counts = re.findall(r"\bgpu:(?:[^:,(]+:)*(\d+)(?=$|[,(])", resources.strip())
            found.append(Node(int(cpus), sum(map(int, counts)), int(number)))
    return found


@cache
def _config(clusters: str | None) -> str:
    return ask("scontrol", "show", "config", cluster=clusters).stdout


def array_limit(clusters: str | None) -> int:
    """The most tasks that the site allows in one job array."""
    sizes = re.findall(r"(?:MaxArraySize\s*=\s*|max_array_tasks=)(\d+)", _config(clusters))
    return max(1, min(map(int, sizes), default=_DEFAULT_ARRAY_SIZE))


@cache
def cpus_per_gpu(partitions: str | None, clusters: str | None) -> int | None:
    """The site's own default, for these partitions or for all."""
    if (variable := os.environ.get("SBATCH_CPUS_PER_GPU", "")).isdigit():
        return int(variable)
    listing = ask("scontrol", "--all", "--oneliner", "show", "partition", cluster=clusters).stdout
    names = "|".join(map(re.escape, partitions.split(","))) if partitions else None
    wanted = rf"PartitionName=({names}) " if names else r".* Default=YES"
    own = "\n".join(line for line in listing.splitlines() if re.match(wanted, line))
    for text in (own, _config(clusters)):
        if counts := re.findall(r"(?i)DefCpuPerGPU\s*=\s*(\d+)", text):
            return min(map(int, counts))
    return None


def _variable(option: str) -> str:
    return f"SBATCH_{_VARIABLES.get(option, option.upper())}"


def from_variables(request: Mapping[str, Any]) -> dict[str, Any]:
    """The values that SBATCH_* variables give to the `cluster.*` keys that are not set."""
    has_memory = any(request.get(key) is not None for key in MEMORY_KEYS)
    keys = (*_TAKEN_AS_KEYS, *(() if has_memory else MEMORY_KEYS))
    unset = {key: os.environ.get(_variable(key)) for key in keys if request.get(key) is None}
    return {key: value for key, value in unset.items() if value}


def clusters_variable() -> str | None:
    return os.environ.get("SBATCH_CLUSTERS") or os.environ.get("SLURM_CLUSTERS") or None


def ignored_variables() -> list[str]:
    """The SBATCH_* variables that would change what only the launcher may set."""
    return sorted(filter(_WOULD_BREAK.fullmatch, os.environ))


@contextmanager
def environment_for_sbatch(options: Iterable[str]) -> Iterator[None]:
    """Hide the variables of an enclosing SLURM job, and those that would override the script."""
    from submitit.helpers import clean_env

    overruling = {*map(_variable, (*options, *MEMORY_KEYS, "cpus_per_gpu")), *ignored_variables()}
    kept = {
        name: value
        for name, value in os.environ.items()
        if name in _FINDS_SLURM or (name.startswith("SBATCH_") and name not in overruling)
    }
    with clean_env():  # which removes those too
        os.environ.update(kept)
        yield
