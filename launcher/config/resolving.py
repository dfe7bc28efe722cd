"""Resolve one job's composed config into plain data."""

import re
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path, PurePath
from typing import Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, read_write

from launcher.base.errors import Refusal
from launcher.config import spellings
from launcher.config.environment import from_environment
from launcher.config.errors import readable_errors
from launcher.config.lightning.callbacks import translate_callbacks
from launcher.config.lightning.tree import NOTICES
from launcher.config.overrides import GROUPS, key_of
from launcher.records.interpolation import assuming_length, plain, resolve_for_length, written
from launcher.records.private import Private, hide_values
from launcher.records.settings import PLUGIN_GROUPS, Config, Settings, declared, unknown_key
from launcher.targets import convert, escaped

_ANY_LENGTH = 1000  # for the checks of a run that has no train.steps
_NOT_FOR_JOBS = ("help", "hydra_help", "hydra_logging")


@dataclass
class ResolvedJob:
    """One job's config as plain data, before any check. The fields are those of `Plan`."""

    config: Config
    choices: dict[str, str]
    overrides: list[str]
    environment: dict[str, str]
    hydra: Config
    deferred: Config
    spellings: dict[str, str]
    private: list[Private] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)


def resolve(
    config: DictConfig, folder: Path, stored_keys: Collection[str] = (), stored_overrides: int = 0
) -> ResolvedJob:
    """Resolve a composed config into plain data, for a run in `folder`.

    On a resume, `stored_keys` and the first `stored_overrides` overrides come from the stored run,
    and are not checked again.
    """
    _keep_shell_variables(config)
    job = written(config)
    hydra = {key: node for key, node in job.pop("hydra").items() if key not in _NOT_FOR_JOBS}
    own = [key for key in job if key not in declared(Settings)]
    for key in own:  # such a key is there to be interpolated, so any other is a typing mistake
        if key not in stored_keys and not is_interpolated(key, [job, hydra]):
            mistake = unknown_key(key, declared(Settings))
            raise Refusal(f"{mistake}\nA key of your own must be used in a ${{...}} somewhere.")

    with readable_errors():
        if "${hydra:" in str(job):
            with read_write(config.hydra):
                config.hydra.runtime.output_dir = escaped(str(folder))
            HydraConfig.instance().set_config(config)
        values, deferred = _values(config, job, own)
        environment = {name: str(value) for name, value in config.hydra.job.env_set.items()}
        private = from_environment(config)
    overrides, notices = hydra["overrides"]["task"], hydra["runtime"]["choices"].pop(NOTICES, [])
    if hydra["runtime"]["choices"].get("recipe") == "lightning":
        translated = translate_callbacks(values, set(map(key_of, overrides)))
        gone = [["callbacks", name] for name in translated]
        private = [each for each in private if list(each.path[:2]) not in gone]
        notices += translated.values()
    hide_values({**values, "hydra": {"job": {"env_set": environment}}}, private)
    # These two must not be resolved again, at another time or in another shell.
    hydra["run"]["dir"], hydra["job"]["env_set"] = escaped(str(folder)), escaped(environment)
    choices = _choices(hydra["runtime"]["choices"], values)
    numbers = spellings.of_job(job, values, overrides[stored_overrides:])
    parts = (values, choices, overrides, environment, hydra, deferred, numbers, private, notices)
    return ResolvedJob(*parts)


def is_interpolated(key: str, config: object) -> bool:
    """Whether an interpolation in `config` refers to a top-level key."""
    return bool(re.search(rf"\$\{{(\.*|[\w.]+:\s*){re.escape(key)}\b", str(config)))


def _values(config: DictConfig, job: Config, own: list[str]) -> tuple[Config, Config]:
    """The resolved values, and the expressions among them that need the run's real length."""
    with assuming_length(None):
        values = {key: plain(config[key]) for key in job if key not in ("scheduler", *own)}
    scheduler = convert("scheduler", job.get("scheduler", {}), dict)
    expressions = {f"scheduler.{name}": value for name, value in scheduler.items()}
    expressions |= {key: job[key] for key in own}
    steps = convert("train", values.get("train"), dict).get("steps") or _ANY_LENGTH
    late, dependent = resolve_for_length(config, expressions, steps)
    values["scheduler"] = {name: late[f"scheduler.{name}"] for name in scheduler}
    values |= {key: late[key] for key in own}
    values = {key: _as_json(key, value) for key, value in values.items()}
    return values, {key: expressions[key] for key in dependent}


def _as_json(key: str, value: Any) -> Any:
    """A resolver may give any object, and a plan holds only what JSON can."""
    if isinstance(value, dict):
        return {name: _as_json(f"{key}.{name}", item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_as_json(key, item) for item in value]
    if isinstance(value, PurePath):
        return str(value)
    if value is None or isinstance(value, str | int | float):
        return value
    raise Refusal(
        f"{key} resolves to a {type(value).__name__}, which a stored config cannot hold.\n"
        "Have the resolver give text or a number, or build the object with a _target_."
    )


def _choices(chosen: dict[str, Any], values: Config) -> dict[str, str]:
    """The option of each group. A group that is set to null has none in Hydra's own list."""
    choices = {group: str(chosen[group]) for group in GROUPS if chosen.get(group)}
    if "logger" not in choices and not values.get("logger"):
        choices["logger"], values["logger"] = "none", {"_target_": "launcher.loggers.Logger"}
    for group in (group for group in PLUGIN_GROUPS if group not in choices):
        if group == "cluster" or "_target_" not in (values.get(group) or {}):
            raise Refusal(f"no {group} is chosen.\nAdd {group}=OPTION; --help lists the options.")
        choices[group] = "custom"
    return choices


def _keep_shell_variables(config: DictConfig) -> None:
    """Escape `${HOME}` and the like in `cluster.setup`, which are for the shell to expand."""
    cluster = config.get("cluster")
    if isinstance(cluster, DictConfig) and (lines := written(cluster).get("setup")):
        lines = lines if isinstance(lines, list) else [lines]
        cluster.setup = [re.sub(r"(?<!\\)\$\{(?=[A-Z_])", r"\\${", str(line)) for line in lines]
