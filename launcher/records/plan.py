"""`Plan`: one job as plain data, which is all that a rank needs to start, locally or on SLURM."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from launcher.records.folder import RunFolder
from launcher.records.private import Private
from launcher.records.record import State
from launcher.records.settings import CheckpointSettings, Config, Settings, TrainSettings

_MAX_RESTARTS = 3  # unless cluster.max_restarts is set


@dataclass(frozen=True)
class Resumed:
    """A run's state when `resume` planned it again, kept so that a failed resume can be undone."""

    state: State  # restored if the resume is refused
    restarts: int  # the record's count, to detect a concurrent resume
    pending: list[str] = field(default_factory=list)  # the record's `pending_overrides`
    overrides: list[str] = field(default_factory=list)  # those, and this resume's on top


@dataclass(frozen=True)
class Trial:
    """How one of `verify`'s jobs differs from an ordinary one. None of them exports."""

    dropout: bool = True
    stop_at: int | None = None  # the step after which it stops, as if it had been asked to
    eval_batches: int = 4  # the most that an evaluation takes


@dataclass(frozen=True)
class Pruning:
    """How a job of a search takes part in `hydra.sweeper.pruner`."""

    rule: Literal["asha", "median"]
    reduction_factor: int
    min_evaluations: int | None  # None leaves it to `records.pruning.first_verdict`
    search: str  # the search's folder, relative to the run's
    leader: str | None = None  # likewise the job of its trial's first seed, if that is another


@dataclass
class Plan:
    """Everything that a job needs in order to run. `settings` is the typed view of its config.

    A command builds the plan and stores it in the run's folder, and each rank runs from it. A plan
    is not changed once it is made. A strategy that needs other settings returns a new one from
    `Strategy.reconcile`.
    """

    folder: str
    cwd: str
    asked: Config  # the config as it was composed
    config: Config  # the same after the checks, which is what the ranks build from
    choices: dict[str, str]  # the option that was chosen in each group
    overrides: list[str]
    hydra: Config = field(default_factory=dict)  # Hydra's own node, not resolved
    deferred: Config = field(default_factory=dict)  # expressions that need the run's real length
    environment: dict[str, str] = field(default_factory=dict)  # set before torch is imported
    notices: list[str] = field(default_factory=list)
    files: dict[str, Any] = field(default_factory=dict)  # JSON for the run's folder, by file name
    forkable: bool = True  # whether a rank may be forked from the command
    resource: str | None = None  # what SLURM calls the devices
    devices_here: int | None = None  # how many this machine has, if the job runs on it
    from_snapshot: bool = False  # whether the user's modules come from a copy, and not from `cwd`
    snapshot: str | None = None  # the code snapshot to run from, which a sweep's jobs share
    code: dict[str, Any] | None = None  # the `CodeVersion` that the record gets once it trains
    private: list[Private] = field(default_factory=list)  # the values from the environment
    # For each smaller number of nodes that an elastic job may take, the values that then differ.
    smaller: dict[str, dict[str, Any]] = field(default_factory=dict)
    awaited_jobs: list[str] = field(default_factory=list)  # `cluster.after`, as in afterok:ID
    entry: str | None = None  # `module:function` that the ranks run in place of training
    predictions: str | None = None  # the file that `predict` writes
    trial: Trial | None = None
    pruning: Pruning | None = None
    rerun_of: str | None = None  # the folder of the run that it repeats
    # From the record of an earlier run that this one is to compare with.
    expected_data: dict[str, str] = field(default_factory=dict)
    expected_modules: dict[str, str] = field(default_factory=dict)
    resumed: Resumed | None = None

    @cached_property
    def run(self) -> RunFolder:
        return RunFolder(Path(self.folder))

    @property
    def settings(self) -> Settings:
        return Settings.of(self.config)

    @property
    def train(self) -> TrainSettings:
        return self.settings.train

    @property
    def checkpoint(self) -> CheckpointSettings:
        return self.settings.checkpoint

    @property
    def devices(self) -> int:
        return self.settings.hardware.devices or 1

    @property
    def nodes(self) -> int:
        return self.settings.hardware.nodes or 1

    @property
    def world_size(self) -> int:
        return self.devices * self.nodes

    @property
    def data_ranks(self) -> int:
        """The data-parallel size. The ranks of a tensor-parallel group share their samples."""
        return max(1, self.world_size // (self.settings.strategy.tensor_parallel or 1))

    @property
    def node_counts(self) -> list[int]:
        """The numbers of nodes that the job can run on, largest first."""
        return sorted({self.nodes, *map(int, self.smaller)}, reverse=True)

    @property
    def max_restarts(self) -> int:
        """How many restarts in a row may bring no new step. A fault is a finding of `verify`."""
        asked = self.settings.cluster.max_restarts
        return 0 if self.trial else _MAX_RESTARTS if asked is None else asked

    @property
    def pack(self) -> int:
        return self.settings.cluster.pack or 1

    def on_nodes(self, count: int) -> "Plan":
        """The plan for one of the `node_counts`."""
        return self.with_values(self.smaller[str(count)]) if str(count) in self.smaller else self

    def choice(self, group: str) -> str:
        """The option as a user types it, such as `strategy=ddp`."""
        return f"{group}={self.choices[group]}"

    def fail(self, *, refused: bool, **fields: Any) -> None:
        """Record an error. If a resume fails before it trains, its overrides are rolled back.

        If it was refused, the run's earlier state is restored too.
        """
        state: State = "failed"
        if self.resumed and self.run.load().pending_overrides is not None:
            fields["pending_overrides"] = self.resumed.pending or None
            state = self.resumed.state if refused else state
        self.run.end(state, refused=refused, **fields)

    def headline(self) -> dict[str, Any]:
        """How the job is executed: the fields of a `Headline`."""
        groups = ("recipe", "strategy", "precision", "hardware", "cluster")
        return {**{group: self.choices[group] for group in groups}, "world_size": self.world_size}

    def with_values(self, values: dict[str, Any]) -> "Plan":
        """A plan whose config has these values, which are given by their dotted keys."""
        return replace(self, config=with_values(self.config, values))


def with_values(config: Config, values: dict[str, Any]) -> Config:
    """A copy of `config` with these values, which are given by their dotted keys."""
    config = copy.deepcopy(config)
    for key, value in values.items():
        *parents, name = key.split(".")
        node: Any = config
        for parent in parents:
            node = node[int(parent) if isinstance(node, list) else parent]
        node[int(name) if isinstance(node, list) else name] = value
    return config


def leaves(config: Config, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each value of `config` that is no section, with its dotted key."""
    for key, value in config.items():
        if isinstance(value, dict) and value:
            yield from leaves(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
