"""Upgrade the plans, configs, searches and manifests that earlier releases have stored.

The readers of those files call it. A key that a later release adds needs no migration: it gets its
default as the file is read.
"""

import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from launcher.base.errors import too_new
from launcher.records.plan import with_values
from launcher.targets import escaped

FORMAT = 3  # of a stored plan and of a stored config. Format 1 carried no number.

Migration = Callable[[dict[str, Any]], dict[str, Any]]

_ARITHMETIC_OF_FORMAT_2 = {
    "train.sync_batch_norm": False,
    "train.exact_means": False,
    "train.allow_split_dependence": True,
}
"""The settings that keep the arithmetic of a run that began under release 0.1 or 0.2."""

_MOVED_IN_FORMAT_3 = {
    "launcher.strategies.fsdp_precision.FSDPPrecision": "launcher.strategies.fsdp.FSDPPrecision",
    "launcher.training.assessment:evaluate": "launcher.worker.evaluate:evaluate",
    "launcher.training.guest.OwnOptimizer": "launcher.framework.ModuleOptimizer",
    "launcher.training.guest.OwnSchedule": "launcher.framework.ModuleSchedule",
}


def migrated_plan(path: Path, values: dict[str, Any], version: int) -> dict[str, Any]:
    return _migrated(path, values, version, {1: _plan_from_format_1, 2: _plan_from_format_2})


def migrated_config(path: Path, config: dict[str, Any], version: int) -> dict[str, Any]:
    # Format 1 held the resolved values as plain text.
    return _migrated(path, config, version, {1: escaped, 2: _config_from_format_2})


def migrated_search(values: dict[str, Any], version: int) -> dict[str, Any]:
    """Upgrade a search.json. The remaining trials must stay comparable with the finished ones."""
    if version < 2:
        old = [f"{key}={str(value).lower()}" for key, value in _ARITHMETIC_OF_FORMAT_2.items()]
        values = values | {"later": [*old, *values["later"]]}
    if version < 3:  # Hydra's plugin ran it, which had more keys and one more sampler
        for name in ("overrides", "later"):
            forced = (re.sub(r"^\+*(?=hydra\.sweeper\.)", "++", each) for each in values[name])
            values[name] = [each.replace("/sampler=motpe", "/sampler=tpe") for each in forced]
        del values["judged"]
        values["averages_seeds"] = False
    return values


def evaluation_of_release_0_1(manifest: Mapping[str, Any]) -> dict[str, Any]:
    """Return the evaluation in a manifest of release 0.1, which kept it among the other metrics."""
    last = manifest["metrics"] if manifest["eval_loss"] is not None else {}
    return {name: value for name, value in last.items() if name.startswith("eval_")}


def framework_state_in(manifest: Mapping[str, Any]) -> dict[str, Any] | None:
    """The state of the Lightning callback, from where checkpoint formats 1 to 3 kept it."""
    state: dict[str, Any] | None = manifest.get("guest")
    return state


def _migrated(
    path: Path, values: dict[str, Any], version: int, migrations: dict[int, Migration]
) -> dict[str, Any]:
    """Apply `migrations` in turn. Each converts the format of its key to the next format."""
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
    configs = {name: _config_from_format_2(values[name]) for name in ("asked", "config")}
    entry = values.get("entry")
    return values | configs | {"entry": entry and _MOVED_IN_FORMAT_3.get(entry, entry)}


def _config_from_format_2(config: dict[str, Any]) -> dict[str, Any]:
    is_lightning = config["recipe"].get("_target_") == "launcher.lightning.Lightning"
    own: dict[str, Any] = {"recipe.split_validation": True} if is_lightning else {}
    # `hf_causal_lm` is known by its keys, since `_target_` may name a subclass.
    if {"held_out", "eval_examples", "packing"} <= config["recipe"].keys():
        own["recipe.held_out_by_file"] = False
        if "_target_" in (config["recipe"].get("lora") or {}):
            own["recipe.lora.train_added_tokens"] = False
    own["callbacks"] = {}  # a key of that name was the user's own, for interpolations
    return with_values(_with_moved_targets(config), _ARITHMETIC_OF_FORMAT_2 | own)


def _with_moved_targets(node: Any) -> Any:
    if not isinstance(node, dict):
        return node
    node = {key: _with_moved_targets(value) for key, value in node.items()}
    if isinstance(target := node.get("_target_"), str):
        node["_target_"] = _MOVED_IN_FORMAT_3.get(target, target)
    return node
