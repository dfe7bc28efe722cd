"""The Hydra config source that reads the launcher's YAML files and the user's."""

from functools import cache
from pathlib import Path
from typing import Any

import yaml
from hydra.plugins.config_source import ConfigResult
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from launcher.base.errors import Refusal
from launcher.base.limits import check_size, too_deep
from launcher.config import spellings
from launcher.config.hydra_internals import FileSource, get_yaml_loader
from launcher.config.overrides import listed_loggers, logger_option
from launcher.records.settings import default_config
from launcher.text import read_config

SCHEME = "launcher"
PACKAGED = "main"
SETTINGS = "launcher_settings"  # a config with no file: every declared key, with its default
_SEVERAL = "launcher.loggers.Several"


class YamlSource(FileSource):
    """Unlike Hydra's own, it takes any Unicode encoding, `precision: 16`, and `time: 12:00:00`."""

    @staticmethod
    def scheme() -> str:
        return SCHEME

    def is_config(self, config_path: str) -> bool:
        if self.file_name(config_path) == self.file_name(SETTINGS):
            return self.provider == PACKAGED
        if _loggers_in(config_path):
            return self.provider == PACKAGED
        if (
            config_path.startswith("logger/")
            and self._is_lightnings
            and super().is_config(config_path)
        ):
            return "_target_" in read_yaml(Path(self.path, self.file_name(config_path)))
        # A config.yaml of the user's belongs to some other program.
        is_primary = self.file_name(config_path) == "config.yaml"
        return super().is_config(config_path) and (self.provider == PACKAGED or not is_primary)

    def is_group(self, config_path: str) -> bool:
        return super().is_group(config_path) and not (
            config_path == "debug" and self._is_lightnings
        )

    @property
    def _is_lightnings(self) -> bool:
        """Whether it is a Lightning project's folder, whose `logger` and `debug` are not ours."""
        return Path(self.path, "trainer").is_dir()

    def load_config(self, config_path: str) -> ConfigResult:
        if self.file_name(config_path) == self.file_name(SETTINGS):
            config = OmegaConf.create(default_config())
            return ConfigResult(self.provider, self.full_path(), config, {"package": "_global_"})
        if names := _loggers_in(config_path):
            members = [{f"/logger@{name}": name} for name in names]
            config = OmegaConf.create({"defaults": [*members, "_self_"], "_target_": _SEVERAL})
            return ConfigResult(self.provider, self.full_path(), config, {"package": None})
        path = Path(self.path, self.file_name(config_path))
        text, content, numbers = _read(path, path.stat().st_mtime_ns)
        spellings.in_files.update(numbers)
        header = self.header(text)
        if config_path.startswith("experiment/") and header.get("package") is None:
            header["package"] = "_global_"
        try:
            config = OmegaConf.create(content)
        except OmegaConfBaseException as error:
            raise Refusal(f"{path}: {error}") from None
        return ConfigResult(self.provider, self.full_path(), config, header)


def _loggers_in(config_path: str) -> list[str] | None:
    """The members of a config such as `logger/[tensorboard,mlflow]`, which has no file."""
    group, _, option = config_path.removesuffix(".yaml").partition("/")
    return listed_loggers(option) if group == "logger" else None


class _Loader(get_yaml_loader()):  # type: ignore[misc]
    """OmegaConf's YAML loader, with YAML 1.2's numbers."""

    def construct_number(self, node: yaml.ScalarNode) -> Any:
        """YAML 1.1 reads 12:00:00 in base 60, and 010 in base 8. Both stay as they were typed."""
        text = node.value
        if ":" in text or (len(text) > 1 and text.isdigit() and text.startswith("0")):
            return text
        is_int = node.tag.endswith("int")
        return self.construct_yaml_int(node) if is_int else self.construct_yaml_float(node)


for _kind in ("int", "float"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_kind}", _Loader.construct_number)


def read_yaml(path: Path) -> dict[str, Any]:
    return _read(path, path.stat().st_mtime_ns)[1]


@cache
def _read(path: Path, modified: int) -> tuple[str, dict[str, Any], spellings.Spellings]:
    """A file's text, its values, and how its numbers are spelled."""
    text = read_config(path)
    try:
        loader = _Loader(text)
        document = loader.get_single_node()
        content = document and loader.construct_document(document)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else "?"
        raise Refusal(f"{path}, line {line}: it is not valid YAML ({error.problem}).") from None
    except yaml.YAMLError as error:
        raise Refusal(f"{path} is not valid YAML: {error}") from None
    except RecursionError:
        raise too_deep(path) from None
    content = {} if content is None else content
    if not isinstance(content, dict):
        raise Refusal(f"{path} must hold `key: value` lines, with a space after each colon.")
    check_size(path, content)
    if isinstance(content.get("defaults"), list):
        content["defaults"] = [_options_as_text(entry) for entry in content["defaults"]]
    return text, content, spellings.in_yaml(document)


def _options_as_text(entry: Any) -> Any:
    if isinstance(entry, dict):
        return {
            group: logger_option(list(map(str, option)))
            if isinstance(option, list) and str(group).split()[-1].lstrip("/") == "logger"
            else _options_as_text(option)
            for group, option in entry.items()
        }
    return str(entry) if type(entry) is int else entry
