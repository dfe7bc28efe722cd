"""The config of a run that is resumed: the one that it ran with, and the overrides on top."""

import copy
import re
from typing import Any

import yaml
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from omegaconf import OmegaConf

from launcher.base.errors import Refusal
from launcher.config.compose import Composed, Composer, explained, keep_shell_variables, plain
from launcher.config.overrides import GROUPS, key_of, normalise, parse
from launcher.plugins import is_set
from launcher.runs.folder import RunFolder
from launcher.runs.plan import Plan
from launcher.runs.settings import SECTIONS, SHARED_KEYS

# A new option of these groups keeps the shared keys, such as hardware.devices and optimizer.lr.
_KEEP_SHARED = ("hardware", "optimizer", "scheduler", "precision")
_FIXED = ("experiment", "checkpoint.load", "checkpoint.init_from")


class Resumption:
    def __init__(self, composer: Composer, overrides: list[str]) -> None:
        self.overrides = overrides
        for key in map(key_of, overrides):
            if key in _FIXED or key.startswith("hydra"):
                raise Refusal(
                    f"resume cannot change {key}: the run goes on in its own folder.\n"
                    "Start a new run instead, with checkpoint.load=DIR."
                )
        self._groups = [override for override in overrides if key_of(override) in GROUPS]
        self._values = [parse(normalise(o)) for o in overrides if o not in self._groups]
        for value in self._values:
            if value.is_sweep_override():
                raise Refusal(f"resume takes one value for each key; got {value.input_line}.")
        self._fresh = composer.compose(self._groups)
        keep_shell_variables(self._fresh)

    def of(self, run: RunFolder) -> Composed:
        stored, choices, earlier = (
            yaml.safe_load((run.path / ".hydra" / f"{name}.yaml").read_bytes())
            for name in ("config", "choices", "overrides")
        )
        config = _escaped(stored)
        defaults: Any = OmegaConf.to_container(self._fresh)
        for section in SECTIONS:  # a later release may have keys that the run did not
            config[section] = {**defaults[section], **config[section]}
        for group in map(key_of, self._groups):
            choice, node = self._fresh.hydra.runtime.choices[group], copy.deepcopy(defaults[group])
            if (choice, node.get("_target_")) == (choices[group], config[group].get("_target_")):
                continue
            if group in _KEEP_SHARED:
                node |= {k: v for k in SHARED_KEYS[group] if is_set(v := config[group].get(k))}
            config[group], choices[group] = node, choice
        keys = [value.key_or_group for value in self._values]
        if "train.steps" in keys and "train.epochs" not in keys:
            config["train"]["epochs"] = None  # which would otherwise still decide the length
        with explained():
            merged = OmegaConf.create(config)
            OmegaConf.set_struct(merged, True)
            ConfigLoaderImpl._apply_overrides_to_config(self._values, merged)
            keep_shell_variables(merged)
            environment = Plan.load(run.path).environment
            return Composed(plain(merged), choices, [*earlier, *self.overrides], environment)


def _escaped(value: Any) -> Any:
    """Stored values are resolved already, so a `${` in one is only text."""
    if isinstance(value, dict):
        return {key: _escaped(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_escaped(item) for item in value]
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value
