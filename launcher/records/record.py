"""The schema of run.json, through which ranks report a run's status to the commands."""

from dataclasses import dataclass, field, fields
from datetime import datetime, timezone
from functools import cache
from typing import Any, Literal, TypeVar

from launcher.records.incidents import Incident
from launcher.records.roles import decides_training

FORMAT = 1
State = Literal[
    "queued", "running", "stopped", "completed", "pruned", "failed", "cancelled", "unknown"
]
R = TypeVar("R", bound="Record")


def now() -> str:
    return datetime.now(timezone.utc).isoformat(timespec="seconds")


@dataclass(kw_only=True)
class Headline:
    """The line that introduces a job: the option of each config group, and the number of ranks."""

    recipe: str = ""
    strategy: str = ""
    precision: str = ""
    hardware: str = ""
    cluster: str = ""
    world_size: int = 1


@dataclass(kw_only=True)
class Record(Headline):
    """The contents of run.json. docs/reference/formats.md says what each field means to a user."""

    format: int = FORMAT
    state: State = "queued"
    reason: str | None = None  # why it waits, or why it stopped
    overrides: list[str] = field(default_factory=list)
    pending_overrides: list[str] | None = None  # a resume's, until it has begun to train
    resumes: list[dict[str, Any]] = field(default_factory=list)  # each `step` and its `overrides`
    rerun_of: str | None = None  # the folder of the run whose config and code it repeats
    notices: list[str] = field(default_factory=list)
    created: str = field(default_factory=now)
    started: str | None = None
    ended: str | None = None

    step: int = 0
    updates: int = 0
    first_step: int | None = None  # of the latest attempt
    last_step: int | None = None
    logged_step: int | None = None
    saved_step: int | None = None  # of the latest checkpoint that it has written
    exported_step: int | None = None  # the step whose weights were exported
    exported_metrics: dict[str, Any] = field(default_factory=dict)  # of that step's evaluation
    metrics: dict[str, Any] = field(default_factory=dict)
    monitor: str = "eval_loss"
    monitor_mode: str = "min"
    samples_per_s: float | None = None
    peak_memory: int | None = None
    micro_batch_size: int | None = None  # the one that `auto` runs with

    error: str | None = None
    traceback: str | None = None
    stacks: str | None = None  # of all ranks, after a crash or a stall
    failed_rank: int | None = None
    refused: bool | None = None  # whether the error came before any training
    has_trained: bool = False  # whether the latest command has finished a step, in any attempt

    owner: str | None = None  # the lock that a local launcher holds while it lives
    submission: str | None = None  # identifies the sbatch call whose job may run it
    job_id: str | None = None
    slurm_cluster: str | None = None  # where the job is, if `--clusters` has sent it elsewhere
    slurm_logs: str | None = None
    pack: list[str] = field(default_factory=list)  # the other runs in its SLURM job, relative to it
    attempt: str | None = None
    restarts: int = 0
    cancel_requested: bool | None = None
    after: str | None = None  # the folder of `cluster.after`

    incidents: list[Incident] = field(default_factory=list)
    nodes: list[str] = field(default_factory=list)  # of the latest attempt, in the ranks' order
    slow_ranks: list[dict[str, Any]] = field(default_factory=list)
    allocated_seconds: float = 0.0  # for which its ranks have existed, in all attempts
    step_seconds: float = 0.0  # of those, what the steps that it keeps have taken
    save_seconds: float | None = None  # what its latest save has cost

    parameters: int | None = None
    compute_dtype: str | None = None
    master_dtype: str | None = None
    plugins: dict[str, str] = field(default_factory=dict)
    versions: dict[str, str] = field(default_factory=dict)
    git_commit: str | None = None
    git_dirty: bool | None = None
    code: list[dict[str, Any]] = field(default_factory=list)  # each `CodeVersion` that has trained
    modules: dict[str, str] = field(default_factory=dict)  # a digest of each of the project's
    data_files: dict[str, str] | None = None  # as a checkpoint's manifest has them

    others: dict[str, Any] = field(default_factory=dict)  # unknown keys, kept on a rewrite

    @classmethod
    def from_json(cls: type[R], values: dict[str, Any]) -> R:
        # The class's own strings for the names, which a call matches much faster.
        known = {name: values[name] for name in _stored_fields() if name in values}
        unknown = values.keys() - known.keys() - {"goodput"}
        return cls(**known, others={name: values[name] for name in unknown})

    def as_json(self) -> dict[str, Any]:
        values = {"format": self.format, **vars(self), "goodput": self.goodput}
        return {**values.pop("others"), **values}

    @property
    def is_active(self) -> bool:
        return self.state in ("queued", "running")

    @property
    def is_finished(self) -> bool:
        """Whether it has ended as it was meant to, so that nothing will start it again unasked."""
        return self.state in ("completed", "pruned")

    @property
    def has_left_pack(self) -> bool:
        """Whether it has ended for good in a SLURM job that may go on for its other runs."""
        return bool(self.pack) and not self.submission

    @property
    def is_submitted(self) -> bool:
        """Whether it is SLURM, and not a local launcher, that knows if the run is alive."""
        return bool(self.job_id) and not self.owner

    @property
    def skipped(self) -> int:
        return self.step - self.updates

    @property
    def goodput(self) -> float | None:
        """The share of the allocation's time that has gone into steps which the run keeps."""
        if not self.step_seconds:
            return None
        return round(min(1.0, self.step_seconds / self.allocated_seconds), 4)

    @property
    def evaluation(self) -> dict[str, Any]:
        return {name: value for name, value in self.metrics.items() if name.startswith("eval_")}

    @property
    def exports_earlier_step(self) -> bool:
        return self.state == "completed" and self.exported_step not in (None, self.step)

    @property
    def results(self) -> dict[str, Any]:
        """The evaluation of the exported weights, or else the latest, with the monitor first."""
        results = self.exported_metrics if self.exports_earlier_step else self.evaluation
        return {name: results[name] for name in (self.monitor, *results) if name in results}

    @property
    def outcome(self) -> dict[str, Any]:
        """What tables compare runs by: the last training loss, and the `results`."""
        return {"loss": self.metrics.get("loss"), **self.results}

    def late_changes(self) -> dict[int, list[str]]:
        """By step, the overrides with which resumes have changed the training after its start."""
        changes: dict[int, list[str]] = {}
        for resume in self.resumes:
            for override in resume["overrides"]:
                if decides_training(override.partition("=")[0].lstrip("+~")):
                    changes.setdefault(resume["step"], []).append(override)
        return changes

    def clear_error(self) -> None:
        self.error = self.traceback = self.stacks = self.failed_rank = self.refused = None


@cache
def _stored_fields() -> list[str]:
    return [item.name for item in fields(Record) if item.name != "others"]


@dataclass(kw_only=True)
class Observed(Record):
    """A record whose state `clusters.liveness` has checked against the locks and SLURM's queue."""

    alive: bool = False  # whether a process or a SLURM job may still change the run
    damaged: bool = False  # whether run.json cannot be read, so that nothing is known
