"""A run's plan and config on disk, and the migrations from earlier formats of them.

A key that a later release adds needs no migration: it gets its default as the file is read.
"""

import json
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import yaml

from launcher.base.errors import too_new
from launcher.base.files import write_json, write_text
from launcher.runs.folder import RunFolder
from launcher.runs.plan import Plan, Resumed, Trial, with_values
from launcher.runs.reading import read_stored
from launcher.runs.settings import PLUGIN_GROUPS, Config, with_defaults
from launcher.targets import escaped

FORMAT = 2  # of both. Format 1 carried no number.

Migration = Callable[[dict[str, Any]], dict[str, Any]]


@dataclass(frozen=True)
class StoredConfig:
    """What `.hydra/` holds, from which a resume starts."""

    config: Config  # in OmegaConf's syntax
    choices: dict[str, str]
    overrides: list[str]


def save_plan(plan: Plan) -> None:
    write_json(plan.run.private / "plan.json", {"format": FORMAT, **asdict(plan)})


def load_plan(folder: Path) -> Plan:
    path = RunFolder(folder).private / "plan.json"

    def parse(contents: bytes) -> Plan:
        values = json.loads(contents)
        values = _migrated(path, values, values.pop("format", 1), {1: _plan_from_format_1})
        values |= {name: with_defaults(values[name]) for name in ("asked", "config")}
        resumed = values["resumed"] and Resumed(**values["resumed"])
        trial = values.get("trial") and Trial(**values["trial"])
        return Plan(**{**values, "folder": str(folder), "resumed": resumed, "trial": trial})

    return read_stored(path, parse, _way_on(folder))


def _way_on(folder: Path) -> str:
    return f"Restore it, or give a new run the same settings and checkpoint.load={folder}"


def save_config(plan: Plan) -> None:
    """Make this plan's config the folder's own, and write the files that its checks made."""
    dumper = getattr(yaml, "CSafeDumper", yaml.SafeDumper)
    for name, value in (
        ("format", {"format": FORMAT}),
        ("config", with_values(escaped(plan.asked), plan.deferred)),
        ("overrides", plan.overrides),
        ("choices", plan.choices),
    ):
        write_text(_yaml(plan.run, name), yaml.dump(value, Dumper=dumper, sort_keys=False))
    for name, value in plan.files.items():
        write_json(plan.run.path / name, value)


def load_config(run: RunFolder) -> StoredConfig:
    def read(name: str, take: Callable[[Any], Any]) -> Any:
        path = _yaml(run, name)
        return read_stored(path, lambda text: take(yaml.safe_load(text)), _way_on(run.path))

    is_numbered = _yaml(run, "format").exists()
    version = read("format", lambda values: int(values["format"])) if is_numbered else 1
    # Format 1 held the resolved values as plain text.
    config = _migrated(_yaml(run, "config"), read("config", _whole), version, {1: escaped})
    return StoredConfig(with_defaults(config), read("choices", _whole), read("overrides", list))


def _whole(values: dict[str, Any]) -> dict[str, Any]:
    """A YAML file that was cut short is still valid, but it lacks the groups that come last."""
    if lacking := [group for group in PLUGIN_GROUPS if group not in values]:
        raise ValueError(f"it has no {lacking[0]}")
    return values


def _yaml(run: RunFolder, name: str) -> Path:
    return run.path / ".hydra" / f"{name}.yaml"


def _migrated(
    path: Path, values: dict[str, Any], version: int, migrations: dict[int, Migration]
) -> dict[str, Any]:
    """`migrations` takes each format to the next."""
    if version > FORMAT:
        raise too_new(path, version, FORMAT)
    for number in range(version, FORMAT):
        values = migrations[number](values)
    return values


def _plan_from_format_1(values: dict[str, Any]) -> dict[str, Any]:
    state, restarts = values.pop("state_before"), values.pop("restarts_before")
    del values["training_only"]  # it marked the jobs of `verify`, which are never started again
    hydra = {
        "job": {"name": "launcher", "env_set": escaped(values["environment"])},
        "job_logging": {"root": None},
        "runtime": {"cwd": values["cwd"], "choices": values["choices"]},
        "overrides": {"task": values["overrides"]},
    }
    return {**values, "hydra": hydra, "resumed": state and {"state": state, "restarts": restarts}}
