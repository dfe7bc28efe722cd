"""A job as plain data. Local and SLURM runs enter the same worker with it."""

import json
import os
import sys
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import yaml

from launcher.base.files import write_json, write_text
from launcher.runs.folder import RunFolder
from launcher.runs.settings import CheckpointSettings, TrainSettings


@dataclass
class Plan:
    """A plugin's `check` may add to `config`, `environment`, `notices` and `files`."""

    folder: str
    cwd: str
    asked: dict[str, Any]  # the config as composed
    config: dict[str, Any]  # the same after the checks: what the worker builds from
    choices: dict[str, str]  # group -> option
    overrides: list[str]
    environment: dict[str, str] = field(default_factory=dict)  # set before torch is imported
    notices: list[str] = field(default_factory=list)
    files: dict[str, Any] = field(default_factory=dict)  # name -> JSON, for the run's folder
    forkable: bool = True  # whether a rank may be forked from a process that has torch
    resource: str | None = None  # what SLURM calls the devices
    from_snapshot: bool = False  # whether the user's modules come from a copy, and not from `cwd`
    training_only: bool = False  # no evaluation and no export, for `verify`
    state_before: str | None = None  # on a resume, the state that a refusal puts back
    restarts_before: int = 0  # on a resume, to notice another that came between

    @cached_property
    def run(self) -> RunFolder:
        return RunFolder(Path(self.folder))

    @property
    def train(self) -> TrainSettings:
        return TrainSettings(**self.config["train"])

    @property
    def checkpoint(self) -> CheckpointSettings:
        return CheckpointSettings(**self.config["checkpoint"])

    @property
    def devices(self) -> int:
        return int(self.config["hardware"]["devices"] or 1)

    @property
    def nodes(self) -> int:
        return int(self.config["hardware"]["nodes"] or 1)

    @property
    def world_size(self) -> int:
        return self.devices * self.nodes

    def choice(self, group: str) -> str:
        """The option as a user types it, such as `strategy=ddp`."""
        return f"{group}={self.choices[group]}"

    def notice(self, message: str) -> None:
        if message not in self.notices:
            self.notices.append(message)

    def headline(self) -> dict[str, Any]:
        """How the job is executed, as run.json and a checkpoint's manifest say it."""
        groups = ("recipe", "strategy", "precision", "hardware", "cluster")
        return {**{group: self.choices[group] for group in groups}, "world_size": self.world_size}

    def enter(self) -> None:
        """Make relative paths and the user's modules mean what they did on the command line."""
        os.chdir(self.cwd)
        if not self.from_snapshot and self.cwd not in sys.path:
            sys.path.insert(0, self.cwd)

    def save(self) -> None:
        write_json(self.run.private / "plan.json", asdict(self))

    @classmethod
    def load(cls, folder: Path) -> "Plan":
        fields = json.loads((RunFolder(folder).private / "plan.json").read_text())
        return cls(**{**fields, "folder": str(folder)})

    def adopt(self) -> None:
        """Make this plan the folder's own config, from which a later resume starts."""
        hydra = self.run.path / ".hydra"
        dumper = getattr(yaml, "CSafeDumper", yaml.SafeDumper)
        for name, value in (
            ("config", self.asked),
            ("overrides", self.overrides),
            ("choices", self.choices),
        ):
            write_text(hydra / f"{name}.yaml", yaml.dump(value, Dumper=dumper, sort_keys=False))
        for name, value in self.files.items():
            write_json(self.run.path / name, value)
