"""A run's plan and config on disk, and the migrations from earlier formats of them.

A key that a later release adds needs no migration: it gets its default as the file is read.
"""

import json
import os
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import yaml

from launcher.base.errors import too_new
from launcher.base.files import write_json, write_private_json, write_text
from launcher.runs.folder import RunFolder
from launcher.runs.plan import Plan, Resumed, Trial, with_values
from launcher.runs.private import ENVIRONMENT, Private, hide_values, value_at, with_values_at
from launcher.runs.reading import read_stored
from launcher.runs.settings import PLUGIN_GROUPS, Config, with_defaults
from launcher.targets import escaped

FORMAT = 3  # of both. Format 1 carried no number.

Migration = Callable[[dict[str, Any]], dict[str, Any]]

ARITHMETIC_OF_FORMAT_2 = {
    "train.sync_batch_norm": False,
    "train.exact_means": False,
    "train.allow_split_dependence": True,
}
"""What keeps a run that began under release 0.1 or 0.2 the training that it was."""


@dataclass(frozen=True)
class StoredConfig:
    """What `.hydra/` holds, from which a resume starts."""

    config: Config  # in OmegaConf's syntax
    choices: dict[str, str]
    overrides: list[str]
    private: list[Private]  # the values in it that came from the environment


def redacted(plan: Plan) -> Plan:
    """The plan as anyone may see it: with expressions for the values from the environment."""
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
    """Where a plan has values from the environment, its owner has a whole one beside the other."""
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
        migrations: dict[int, Migration] = {1: _plan_from_format_1, 2: _plan_from_format_2}
        values = _migrated(path, values, values.pop("format", 1), migrations)
        values |= {name: with_defaults(values[name]) for name in ("asked", "config")}
        values["private"] = [Private(*each) for each in values.get("private", [])]
        resumed = values["resumed"] and Resumed(**values["resumed"])
        trial = values.get("trial") and Trial(**values["trial"])
        return Plan(**{**values, "folder": str(folder), "resumed": resumed, "trial": trial})

    plan = read_stored(path, parse, _way_on(folder))
    hide_values({**plan.asked, "hydra": plan.hydra}, plan.private)
    return plan


def _readable(path: Path) -> Path | None:
    return path if os.access(path, os.R_OK) else None


def _way_on(folder: Path) -> str:
    return f"Restore it, or give a new run the same settings and checkpoint.load={folder}"


def save_config(plan: Plan) -> None:
    """Make this plan's config the folder's own, and write the files that its checks made."""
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


def load_config(run: RunFolder) -> StoredConfig:
    def read(name: str, take: Callable[[Any], Any]) -> Any:
        path = _yaml(run, name)
        return read_stored(path, lambda text: take(yaml.safe_load(text)), _way_on(run.path))

    is_numbered = _yaml(run, "format").exists()
    version = read("format", lambda values: int(values["format"])) if is_numbered else 1
    # Format 1 held the resolved values as plain text.
    migrations: dict[int, Migration] = {1: escaped, 2: _config_from_format_2}
    config = _migrated(_yaml(run, "config"), read("config", _whole), version, migrations)
    # Anyone else gets the expressions, which then give the values of their own environment.
    path = _readable(_private_values(run))
    own = read_stored(path, json.loads, _way_on(run.path)) if path else []
    return StoredConfig(
        with_defaults(with_values_at(config, ((keys, value) for keys, _, value in own))),
        read("choices", _whole),
        read("overrides", list),
        [Private(keys, expression) for keys, expression, _ in own],
    )


def _private_values(run: RunFolder) -> Path:
    return run.private / "config.private.json"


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


def _plan_from_format_2(values: dict[str, Any]) -> dict[str, Any]:
    return values | {name: _config_from_format_2(values[name]) for name in ("asked", "config")}


def _config_from_format_2(config: dict[str, Any]) -> dict[str, Any]:
    is_lightning = config["recipe"].get("_target_") == "launcher.lightning.Lightning"
    own: dict[str, Any] = {"recipe.split_validation": True} if is_lightning else {}
    # `hf_causal_lm` is known by its keys, since `_target_` may name a subclass.
    if {"held_out", "eval_examples", "packing"} <= config["recipe"].keys():
        own["recipe.held_out_by_file"] = False
        if "_target_" in (config["recipe"].get("lora") or {}):
            own["recipe.lora.train_added_tokens"] = False
    return with_values(config, ARITHMETIC_OF_FORMAT_2 | own)
