"""Write and read a run's plan and config. `migrations.py` reads the earlier formats of both."""

import json
import os
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import yaml

from launcher.base.files import write_json, write_private_json, write_text
from launcher.records.folder import RunFolder
from launcher.records.migrations import FORMAT, migrated_config, migrated_plan
from launcher.records.plan import Plan, Pruning, Resumed, Trial, with_values
from launcher.records.private import ENVIRONMENT, Private, hide_values, value_at, with_values_at
from launcher.records.reading import read_stored
from launcher.records.settings import PLUGIN_GROUPS, Config, with_defaults
from launcher.targets import escaped


@dataclass(frozen=True)
class StoredConfig:
    """The contents of a run's `.hydra/` folder, from which `resume` plans the run again."""

    config: Config  # in OmegaConf's syntax
    choices: dict[str, str]
    overrides: list[str]
    private: list[Private]  # the values in it that came from the environment


def redacted(plan: Plan) -> Plan:
    """Return the plan with each value from the environment replaced by its expression."""
    if not plan.private:
        return plan
    names = {path[-1]: text for path, text in plan.private if path[:-1] == ENVIRONMENT}
    return replace(
        plan,
        asked=with_values_at(plan.asked, plan.private),
        config=with_values_at(plan.config, plan.private),
        hydra=with_values_at({"hydra": plan.hydra}, plan.private)["hydra"],
        environment={name: names.get(name, value) for name, value in plan.environment.items()},
    )


def save_plan(plan: Plan) -> None:
    """Write the redacted plan, and a full copy for the owner alone if it has private values."""
    own = plan.run.private / "plan.private.json"
    if plan.private:
        write_private_json(own, {"format": FORMAT, **asdict(plan)})
    else:
        own.unlink(missing_ok=True)
    write_json(plan.run.private / "plan.json", {"format": FORMAT, **asdict(redacted(plan))})


def load_plan(folder: Path) -> Plan:
    private = RunFolder(folder).private
    path = _readable(private / "plan.private.json") or private / "plan.json"

    def parse(contents: bytes) -> Plan:
        values = json.loads(contents)
        values = migrated_plan(path, values, values.pop("format", 1))
        values |= {name: with_defaults(values[name]) for name in ("asked", "config")}
        values["private"] = [Private(*each) for each in values.get("private", [])]
        resumed = values["resumed"] and Resumed(**values["resumed"])
        trial = values.get("trial") and Trial(**values["trial"])
        pruning = values.get("pruning") and Pruning(**values["pruning"])
        parts = {"resumed": resumed, "trial": trial, "pruning": pruning}
        return Plan(**{**values, "folder": str(folder), **parts})

    plan = read_stored(path, parse, _recovery_advice(folder))
    hide_values({**plan.asked, "hydra": plan.hydra}, plan.private)
    return plan


def _readable(path: Path) -> Path | None:
    return path if os.access(path, os.R_OK) else None


def _recovery_advice(folder: Path) -> str:
    return f"Restore it, or give a new run the same settings and checkpoint.load={folder}"


def save_config(plan: Plan) -> None:
    """Write the plan's config to `.hydra/`, and the plan's `files` to the run's folder."""
    dumper = getattr(yaml, "CSafeDumper", yaml.SafeDumper)
    config = with_values(escaped(plan.asked), plan.deferred)
    own = [(*each, value_at(config, each.path)) for each in plan.private]
    if own:
        write_private_json(_private_values(plan.run), own)
    else:
        _private_values(plan.run).unlink(missing_ok=True)
    for name, value in (
        ("config", with_values_at(config, plan.private)),
        ("format", {"format": FORMAT}),
        ("overrides", plan.overrides),
        ("choices", plan.choices),
    ):
        write_text(_yaml(plan.run, name), yaml.dump(value, Dumper=dumper, sort_keys=False))
    for name, value in plan.files.items():
        write_json(plan.run.path / name, value)


def load_config(run: RunFolder, *, with_private: bool = True) -> StoredConfig:
    """Without `with_private`, values from the environment stay the expressions that gave them."""
    loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)

    def read(name: str, take: Callable[[Any], Any]) -> Any:
        path = _yaml(run, name)
        return read_stored(
            path, lambda text: take(yaml.load(text, loader)), _recovery_advice(run.path)
        )

    is_numbered = _yaml(run, "format").exists()
    version = read("format", lambda values: int(values["format"])) if is_numbered else 1
    config = migrated_config(_yaml(run, "config"), read("config", _check_complete), version)
    # Other users cannot read this file, so the expressions resolve in their own environment.
    path = with_private and _readable(_private_values(run))
    own = read_stored(path, json.loads, _recovery_advice(run.path)) if path else []
    return StoredConfig(
        with_defaults(with_values_at(config, ((keys, value) for keys, _, value in own))),
        read("choices", _check_complete),
        read("overrides", list),
        [Private(keys, expression) for keys, expression, _ in own],
    )


def _private_values(run: RunFolder) -> Path:
    return run.private / "config.private.json"


def _check_complete(values: dict[str, Any]) -> dict[str, Any]:
    """Detect a truncated YAML file, which still parses but lacks the groups that come last."""
    if lacking := [group for group in PLUGIN_GROUPS if group not in values]:
        raise ValueError(f"it has no {lacking[0]}")
    return values


def _yaml(run: RunFolder, name: str) -> Path:
    return run.path / ".hydra" / f"{name}.yaml"
