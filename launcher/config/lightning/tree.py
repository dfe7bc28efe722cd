"""Run a project that is laid out as lightning-hydra-template from its own config tree.

Its names clash with the launcher's (`train`, `logger`, `debug`), so Hydra composes the two apart,
each with its own overrides. The project's nodes then move into the launcher's config with their
interpolations unresolved, since those may need the run's folder or hold a secret.
"""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from hydra.conf import ConfigSourceInfo
from hydra.core.config_store import ConfigStore
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, read_write

from launcher.base.errors import Refusal
from launcher.config.errors import readable_errors
from launcher.config.hydra_internals import (
    ConfigLoaderImpl,
    create_config_search_path,
    list_overrides,
)
from launcher.config.lightning.callbacks import class_of
from launcher.config.lightning.trainer import Translation
from launcher.config.overrides import GROUPS, key_of, listed_loggers, normalise, parse
from launcher.config.source import read_yaml
from launcher.records.interpolation import import_resolvers, plain, written
from launcher.records.settings import Config, Settings, declared
from launcher.targets import escaped

NOTICES = "lightning_notices"
"""The key of `hydra.runtime.choices` under which the translation leaves its notices."""

_PRIMARIES = ("train", "config")
_MOVED = {"model": "recipe.module", "data": "recipe.datamodule", "datamodule": "recipe.datamodule"}
_OTHERS = "project"  # the key under which the rest goes, as far as something refers to it
# An absolute key in an interpolation: alone, or as the argument of a resolver that looks it up.
_REFERENCE = re.compile(
    r"(?<!\\)(\$\{\s*(?:oc\.(?:select|dict\.\w+):\s*)?)([A-Za-z_][\w.-]*)(?=\s*[},\[])"
)


class LightningTree:
    """A folder of configs whose primary one builds a Trainer."""

    def __init__(self, primary: Path, is_named: bool) -> None:
        self._primary, self._folder, self._is_named = primary, primary.parent, is_named
        self._loader = ConfigLoaderImpl(create_config_search_path(f"file://{self._folder}"))

    @classmethod
    def find(cls, folder: str | None, name: str) -> "LightningTree | None":
        """`name` is that of `--config-name`, which is "config" unless the user has given one."""
        is_named = name != "config"
        for stem in [name.removesuffix(".yaml")] if is_named else _PRIMARIES:
            if folder and (path := Path(folder, f"{stem}.yaml").absolute()).is_file():
                with suppress(Refusal):  # the file may be of any other program
                    if _builds_trainer(read_yaml(path)):
                        return cls(path, is_named)
        return None

    def is_used(self, overrides: list[str]) -> bool:
        """Not by a command that names the module itself."""
        keys = map(key_of, overrides)
        names_module = any(k.endswith(("@recipe.module", "recipe.module._target_")) for k in keys)
        return not names_module and (self._is_named or "recipe=lightning" in overrides)

    def compose(
        self, overrides: list[str], mode: RunMode, compose_own: Callable[[list[str]], DictConfig]
    ) -> DictConfig:
        """`compose_own` composes the launcher's config, from its overrides."""
        ours = [each for each in overrides if not self._is_projects(each, overrides)]
        theirs = [each for each in overrides if each not in ours]
        theirs += [f"++{each.lstrip('+')}" for each in ours if key_of(each) == "seed"]
        project, typed = self._composed(theirs, mode), set(map(key_of, ours))
        with readable_errors():
            translation = self._translated(project, typed)
        options = {"recipe": "lightning", **translation.options}
        config = compose_own([*(f"{g}={o}" for g, o in options.items() if g not in typed), *ours])
        with readable_errors():
            for key, value in translation.values.items():
                is_replaced = key.partition(".")[0] in typed & {"strategy", "logger"}
                if not (key in typed or is_replaced):
                    OmegaConf.update(config, key, value, merge=False, force_add=True)
            list_overrides(config, [parse(_readable(each, mode)) for each in overrides])
            config.hydra.job.config_name = self._primary.stem if self._is_named else "config"
            source = ConfigSourceInfo(escaped(str(self._folder)), "file", "command-line")
            with read_write(config.hydra.runtime):
                config.hydra.runtime.config_sources.append(source)  # for `extend`
            notices = escaped(translation.notices)
            OmegaConf.update(config, f"hydra.runtime.choices.{NOTICES}", notices, force_add=True)
        return config

    def _is_projects(self, override: str, overrides: list[str]) -> bool:
        key, value = key_of(override), override.partition("=")[2].strip("'")
        root = re.split(r"[./@]", key)[0]
        if root == "logger":  # the launcher's, if the project has no such option
            chosen = [
                each.partition("=")[2].strip("'") for each in overrides if key_of(each) == root
            ]
            names = [n for each in chosen for n in listed_loggers(each) or each.split(",")]
            return all((self._folder / root / f"{n}.yaml").exists() for n in names)
        if root == "debug":
            return value.lower() not in ("true", "false")
        if root in ("train", "hydra"):
            return key == root
        if root in ("experiment", "callbacks") or root not in declared(Settings):
            return True
        is_group = (self._folder / root).is_dir()
        return root in ("optimizer", "scheduler") and (is_group or root in read_yaml(self._primary))

    def _composed(self, overrides: list[str], mode: RunMode) -> Config:
        for override in (each for each in overrides if key_of(each) == "hparams_search"):
            raise Refusal(
                f"{override} is for Hydra's Optuna plugin, and the launcher searches by itself.\n"
                'Use -m hydra/sweeper=optuna, with overrides as in "model.lr=interval(0.01,1)".'
            )
        for group in ("hydra/hydra_logging", "hydra/job_logging"):  # a plugin's, and not used here
            ConfigStore.instance().store("colorlog", {}, group)
        with readable_errors():
            lines = [_readable(each, mode) for each in overrides]
            project = written(self._loader.load_configuration(self._primary.name, lines, mode))
        del project["hydra"]
        if "PROJECT_ROOT" not in os.environ:  # which the project's own script would have set
            root = escaped(str(self._folder.parent))
            project = _with_text(project, lambda text: text.replace("${oc.env:PROJECT_ROOT}", root))
        import_resolvers({**project, "recipe": [project.get(key) for key in _MOVED]})
        return project

    def _translated(self, project: Config, typed: set[str]) -> Translation:
        def resolved(key: str) -> Any:
            return plain(OmegaConf.select(config, key, throw_on_missing=True))

        config, translation = OmegaConf.create(project), Translation()
        if project.get("task_name") == "eval" or resolved("train") is False:
            raise Refusal(
                f"{self._primary.name} is to test, and not to train.\nRun: python -m launcher "
                f"evaluate --config-dir {self._folder} recipe=lightning recipe.evaluate=test "
                "--checkpoint FILE"
            )
        given = (key for key in project.get("trainer") or {} if key != "default_root_dir")
        trainer = {key: resolved(f"trainer.{key}") for key in given}
        if "train.steps" in typed:
            trainer |= {"max_epochs": None, "max_steps": 1}
        translation.add_trainer(trainer)
        values = translation.values
        if (trainer.get("accumulate_grad_batches") or 1) > 1:
            size = resolved("data.batch_size") or resolved("datamodule.batch_size")
            values["train.micro_batch_size"] = size if isinstance(size, int) else None
        callbacks, loggers = (_built(project.get(key)) for key in ("callbacks", "logger"))
        for name, node in list(callbacks.items()):
            if class_of(node) == "ModelCheckpoint":
                node.pop("dirpath", None)
            if trainer.get("fast_dev_run") and class_of(node) in (
                "ModelCheckpoint",
                "EarlyStopping",
            ):
                del callbacks[name]
        if "logger" not in typed:
            translation.add_loggers({} if trainer.get("fast_dev_run") else loggers)
        values |= {f"callbacks.{name}": node for name, node in callbacks.items()}
        values |= {ours: project[key] for key, ours in _MOVED.items() if project.get(key)}
        values |= {"seed": resolved("seed") or 0, "recipe.test": bool(resolved("test"))}
        if project.get("ckpt_path") and "checkpoint.init_from" not in typed:
            values["checkpoint.load"] = project["ckpt_path"]
        translation.values = _with_references(values, project)
        return translation


def _builds_trainer(primary: Config) -> bool:
    """A primary config of the launcher's own kind has the shipped `config` among its defaults."""
    entries = [each for each in primary.get("defaults") or [] if each != "_self_"]
    groups = [str(next(iter(each), "")) if isinstance(each, dict) else each for each in entries]
    return "trainer" in (*groups, *primary) and not {"config", "/config"} & set(groups)


def _readable(override: str, mode: RunMode) -> str:
    """Quote what Hydra would reject. The project's groups are not the launcher's of those names."""
    is_kept = override.startswith("~") or key_of(override) in GROUPS
    if is_kept and key_of(override) == "logger":
        return override.replace("'", "")
    return override if is_kept else normalise(override, mode == RunMode.MULTIRUN)


def _built(group: Any) -> dict[str, Config]:
    """The entries that the template would instantiate."""
    entries = group.items() if isinstance(group, dict) else ()
    return {name: node for name, node in entries if isinstance(node, dict) and "_target_" in node}


def _with_references(values: Config, project: Config) -> Config:
    """Point the interpolations at where their keys now are, and add the keys that they need."""
    needed: Config = {}

    def moved(match: re.Match[str]) -> str:
        start, path = match[1], match[2]
        root, dot, rest = path.partition(".")
        if root in _MOVED:
            return f"{start}{_MOVED[root]}{dot}{rest}"
        if root not in project:  # a mistake, which is reported under the name that was written
            return match[0]
        parts: list[str] = []
        node = project
        for part in path.split("."):
            if isinstance(node, dict) and part in node:
                parts, node = [*parts, part], node[part]
        if (key := ".".join([_OTHERS, *parts])) not in needed:
            needed[key] = None
            needed[key] = rewritten(node)
        return f"{start}{_OTHERS}.{path}"

    def rewritten(node: Any) -> Any:
        return _with_text(node, lambda text: _REFERENCE.sub(moved, text))

    own: Config = rewritten(values)
    return own | dict(sorted(needed.items()))


def _with_text(node: Any, change: Callable[[str], str]) -> Any:
    if isinstance(node, dict):
        return {key: _with_text(value, change) for key, value in node.items()}
    if isinstance(node, list):
        return [_with_text(value, change) for value in node]
    return change(node) if isinstance(node, str) else node
