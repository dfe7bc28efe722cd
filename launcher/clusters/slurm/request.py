"""The cluster.* settings, as the options of one sbatch request."""

import re
import shlex
import sys
from contextlib import suppress
from itertools import groupby
from typing import Any

from launcher.base.errors import Failure, Refusal, Unsupported
from launcher.base.notices import notice
from launcher.clusters.slurm import site
from launcher.records.plan import Plan
from launcher.records.settings import Lines, SbatchOptions, SlurmSettings, declared

MAX_REQUEUES = 20  # unless cluster.max_requeues is set

_PLAIN = tuple(declared(SbatchOptions))
# The CPUs for each GPU where the site has no default: at most, and if its nodes are not known.
_MAX_CPUS, _DEFAULT_CPUS = 8, 4
_FROM_HARDWARE = r"nodes|ntasks.*|tasks_per_node|gpus.*"
_SET_BY_LAUNCHER = r"array|output|error|open_mode|signal|wrap|chdir|(no_)?requeue|wait|parsable"


class Request(SlurmSettings):
    """Validates one job's `cluster.*` settings, and turns them into sbatch and srun options."""

    def check_settings(self) -> None:
        limit = self.seconds()
        if limit and self.signal_seconds and self.signal_seconds >= limit:
            raise Refusal(
                f"cluster.signal_seconds={self.signal_seconds} would stop the job as it starts, "
                f"with cluster.time={self.time}.\nLower the first, or raise the second."
            )
        memory = [key for key in site.MEMORY_KEYS if getattr(self, key) is not None]
        for key in memory:
            if not re.fullmatch(r"(?i)\d+([KMGT]B?)?", getattr(self, key)):
                raise Refusal(
                    f"cluster.{key}={getattr(self, key)} is not a size that SLURM reads.\n"
                    "Write a whole number with K, M, G or T, such as 64G."
                )
        if len(memory) > 1:
            raise Refusal(f"cluster.{memory[0]} and cluster.{memory[1]} are both set.\nKeep one.")
        for key, value in self._extra().items():
            self._check_extra(key, value)
        texts = {
            **{k: getattr(self, k) for k in (*_PLAIN, "gpu_type")},
            **self._extra(),
        }
        for key, value in texts.items():
            if re.search(r"[\0-\x1f]", str(value)):
                raise Refusal(
                    f"cluster's {key} has a line break or a control character.\nRemove it."
                )
        self.command(), self.srun_arguments()

    def _check_extra(self, key: str, value: Any) -> None:
        name = f"cluster.extra.{key}"
        if not re.fullmatch(r"[a-z][a-z0-9_]+", key) or isinstance(value, dict | list):
            raise Refusal(f"{name} must be the long name of an sbatch option, with one value.")
        if re.fullmatch(_FROM_HARDWARE, key):
            raise _contradiction(name)
        if key == "cpus_per_gpu" and not str(value).isdigit():
            raise Refusal(f"{name}={value} is not a number of CPUs.")
        if re.fullmatch(_SET_BY_LAUNCHER, key):
            raise Refusal(f"{name} is set by the launcher itself.\nRemove it.")
        if key in declared(SlurmSettings):
            raise Refusal(f"{name} has a key of its own.\nUse cluster.{key}.")

    def _extra(self) -> dict[str, Any]:
        return {str(k).lstrip("-").replace("-", "_"): v for k, v in (self.extra or {}).items()}

    def seconds(self) -> int | None:
        """The time limit; None if there is none, or if the partition decides."""
        if self.time is None or self.time.upper() in ("UNLIMITED", "INFINITE"):
            return None
        match = re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", self.time)
        if not match:
            raise Refusal(
                f"cluster.time={self.time} is not a time that SLURM reads.\n"
                "Write minutes, HH:MM:SS or D-HH:MM:SS, such as 90, 12:00:00 or 2-00:00:00."
            )
        parts = [int(part) for part in match[2].split(":")]
        units = (3600, 60, 1) if match[1] or len(parts) == 3 else (60, 1)
        seconds = int(match[1] or 0) * 86400 + sum(
            p * u for p, u in zip(parts, units, strict=False)
        )
        return -(-seconds // 60) * 60 or None  # SLURM rounds up to minutes, and 0 is no limit

    def warning_seconds(self) -> int:
        """How long before its time limit the job is signalled to save.

        By default a tenth of the limit, within bounds that leave a short job time to train.
        """
        limit = self.seconds()
        return self.signal_seconds or (min(max(limit // 10, 15), 300) if limit else 120)

    def options(self, plan: Plan, jobs: int = 1) -> dict[str, Any]:
        """The sbatch options for a pack of so many such jobs, by their names with underscores."""
        options = {key: getattr(self, key) for key in _PLAIN}
        options |= {
            "job_name": self.job_name or plan.choices["recipe"],
            "nodes": plan.nodes,
            "ntasks_per_node": plan.devices,
            "cpus_per_task": self.cpus(plan, jobs),
            "signal": f"USR2@{self.warning_seconds()}",
            "requeue": True,
            "clusters": self.clusters(),
        }
        if plan.smaller:  # with a count of tasks, SLURM would always take the fewest nodes
            options |= {
                "nodes": f"{plan.node_counts[-1]}-{plan.nodes}",
                "mincpus": options.pop("ntasks_per_node") * options.pop("cpus_per_task"),
                "no_kill": True,  # the job outlives a node
            }
        if plan.resource == "gpu":
            options["gpus_per_node"] = ":".join(filter(None, [self.gpu_type, str(plan.devices)]))
        elif self.gpu_type or self.mem_per_gpu:
            raise Unsupported(
                f"cluster.{'gpu_type' if self.gpu_type else 'mem_per_gpu'} is set, but "
                f"{plan.choice('hardware')} asks for no GPU.\n"
                "Use hardware=cuda, or unset it, and SBATCH_MEM_PER_GPU too."
            )
        elif plan.resource:
            options["gres"] = f"{plan.resource}:{plan.devices}"
        # Some sites list their Gaudis as a type of GPU, as in gpu:hl225:8.
        if "gpu" in str(self._extra().get("gres")) and plan.resource in (None, "gpu"):
            raise _contradiction("cluster.extra.gres")
        options |= self._extra()
        if plan.awaited_jobs:
            others = [options["dependency"]] if options.get("dependency") else []
            by_kind = groupby(sorted(plan.awaited_jobs), key=lambda each: each.partition(":")[0])
            own = [kind + "".join(e.removeprefix(kind) for e in each) for kind, each in by_kind]
            options["dependency"] = ",".join([*own, *others])
            options["kill_on_invalid_dep"] = "yes"
        # A task has one GPU, and sbatch takes only one of this and cpus_per_task.
        options.pop("cpus_per_gpu", None)
        # sbatch takes a backslash as an escape even between quotes.
        return {
            key: value.replace("\\", "\\\\") if isinstance(value, str) else value
            for key, value in options.items()
            if value is not None and value is not False
        }

    def clusters(self) -> str | None:
        """sbatch's `--clusters`, which every later query about the job needs too."""
        given = self._extra().get("clusters")
        return str(given) if given else site.clusters_variable()

    def cpus(self, plan: Plan, jobs: int = 1) -> int:
        """The CPUs per task. Many sites grant memory per CPU, so a GPU gets its share of them."""
        needed = (plan.settings.hardware.threads or 1) + plan.train.workers
        if jobs > 1 and not self.cpus_per_task:
            needed = max(needed, self._within_a_node(needed * jobs, plan))
        if self.cpus_per_task or not plan.resource:
            return self.cpus_per_task or needed
        return self._extra().get("cpus_per_gpu") or max(needed, self._cpus_per_gpu())

    def _within_a_node(self, cpus: int, plan: Plan) -> int:
        """The jobs of a pack take turns on the CPUs, if no node has enough for all."""
        with suppress(Failure):
            if nodes := site.nodes(self.partition, self.clusters()):
                return min(cpus, max(node.cpus for node in nodes) // plan.devices)
        return cpus

    def _cpus_per_gpu(self) -> int:
        where = self.partition, self.clusters()
        try:
            shares = [node.cpus // node.gpus for node in site.nodes(*where) if node.gpus]
        except Failure as error:
            notice(
                f"{error}, so each GPU gets {_DEFAULT_CPUS} CPUs. "
                "Set cluster.cpus_per_task for more."
            )
            return _DEFAULT_CPUS
        if shares:
            return site.cpus_per_gpu(*where) or min(*shares, _MAX_CPUS)
        return _DEFAULT_CPUS

    def setup_lines(self) -> list[str]:
        return [self.setup] if isinstance(self.setup, str) else list(self.setup or [])

    def srun_arguments(self) -> list[str]:
        return _words("srun_args", self.srun_args)

    def command(self) -> str:
        """What starts Python in each task."""
        default = "python" if self.container else sys.executable
        return shlex.join([*_words("container", self.container), self.python or default])


def _words(key: str, value: Lines) -> list[str]:
    try:
        return shlex.split(value) if isinstance(value, str) else list(value or [])
    except ValueError as error:
        raise Refusal(f"cluster.{key} cannot be split into words: {error}.\nGive a list.") from None


def _contradiction(key: str) -> Refusal:
    return Refusal(
        f"{key} would contradict the hardware settings.\n"
        "Use hardware.nodes, hardware.devices, hardware=cuda and cluster.gpu_type."
    )
