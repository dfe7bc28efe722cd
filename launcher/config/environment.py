"""Find the config values that depend on `${oc.env:...}`. They may be secrets."""

import os
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from omegaconf import DictConfig, ListConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from omegaconf.resolvers import oc

from launcher.records.interpolation import written
from launcher.records.private import ENVIRONMENT, Keys, Private


def from_environment(config: DictConfig) -> list[Private]:
    """The values that are resolved from an environment variable, directly or through other keys."""
    raw = written(config)
    if "oc.env" not in str(raw):
        return []
    reads: list[str] = []

    def env(key: str, *default: Any) -> Any:
        reads.append(key)
        return oc.env(key, *default)

    found = []
    job = {key: node for key, node in raw.items() if key != "hydra"}
    OmegaConf.register_new_resolver("oc.env", env, replace=True)
    try:
        for holder, path, expression in (
            *_interpolations(config, job, []),
            *_interpolations(config.hydra.job.env_set, raw["hydra"]["job"]["env_set"], ENVIRONMENT),
        ):
            reads.clear()
            with suppress(OmegaConfBaseException):  # already reported, when all was resolved
                value = holder[path[-1]]
                value = OmegaConf.to_object(value) if OmegaConf.is_config(value) else value
                if any(name in os.environ for name in reads) and isinstance(
                    value, str | dict | list
                ):
                    found.append(Private(path, expression))
    finally:
        OmegaConf.register_new_resolver("oc.env", oc.env, replace=True)
    return found


def _interpolations(
    node: DictConfig | ListConfig, raw: Any, path: Keys
) -> Iterator[tuple[Any, Keys, str]]:
    for key, value in raw.items() if isinstance(raw, dict) else enumerate(raw):
        if isinstance(value, dict | list):
            yield from _interpolations(node[key], value, [*path, key])
        elif isinstance(value, str) and "${" in value:
            yield node, [*path, key], value
