"""Every use of Hydra's and OmegaConf's private names. pyproject.toml bounds both versions."""

import traceback
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from hydra._internal.callbacks import Callbacks
from hydra._internal.config_loader_impl import ConfigLoaderImpl, get_overrides_dirname
from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra._internal.hydra import Hydra
from hydra._internal.sources_registry import SourcesRegistry
from hydra._internal.utils import create_config_search_path, get_args_parser
from hydra.core.override_parser.types import ChoiceSweep, Override, ValueType
from omegaconf import Container, DictConfig
from omegaconf._utils import _get_value, get_yaml_loader
from omegaconf.errors import OmegaConfBaseException

__all__ = [
    "Callbacks",
    "ConfigLoaderImpl",
    "FileSource",
    "Hydra",
    "SourcesRegistry",
    "apply_overrides",
    "create_config_search_path",
    "get_args_parser",
    "get_yaml_loader",
    "list_overrides",
    "root_of",
    "split_sweep",
    "sweep_of",
    "with_choices",
]


class FileSource(FileConfigSource):
    """Hydra's source of YAML files, with what a subclass needs under public names."""

    def file_name(self, config_path: str) -> str:
        return self._normalize_file_name(config_path)

    def header(self, text: str) -> dict[str, str | None]:
        return self._get_header_dict(text)


def apply_overrides(overrides: Sequence[Override], config: DictConfig) -> None:
    ConfigLoaderImpl._apply_overrides_to_config(list(overrides), config)


def list_overrides(config: DictConfig, overrides: Sequence[Override]) -> None:
    """Record a job's overrides in its `hydra` node, as composing it would."""
    task = [override for override in overrides if not override.is_hydra_override()]
    how = config.hydra.job.config.override_dirname
    config.hydra.overrides.task = [override.input_line for override in task]
    config.hydra.job.override_dirname = get_overrides_dirname(
        task, how.exclude_keys, how.item_sep, how.kv_sep
    )


def sweep_of(override: Override) -> object:
    """An override's parsed sweep, such as a `RangeSweep`, without generating its values."""
    return override._value


def with_choices(override: Override, values: Sequence[str]) -> Override:
    """The override as a sweep over `values`, which Hydra will write out unchanged."""
    choices = ChoiceSweep(list=list(values), simple_form=True)
    return replace(override, value_type=ValueType.SIMPLE_CHOICE_SWEEP, _value=choices)


def split_sweep(overrides: list[Override]) -> list[list[str]]:
    """The overrides of each job of a grid, in the order of Hydra's basic sweeper."""
    (jobs,) = BasicSweeper.split_arguments(overrides, max_batch_size=None)
    return jobs


def root_of(error: OmegaConfBaseException) -> Any:
    """The whole config in which an error was raised."""
    return error.parent_node._get_root()


@contextmanager
def watching_interpolations(on_result: Callable[[Any], None]) -> Iterator[None]:
    """Call `on_result` with the value of each interpolation, nested ones included."""
    resolve = Container._resolve_interpolation_from_parse_tree

    def watched(*args: Any, **kwargs: Any) -> Any:
        node = resolve(*args, **kwargs)
        on_result(_get_value(node))
        return node

    Container._resolve_interpolation_from_parse_tree = watched  # type: ignore[method-assign]
    try:
        yield
    finally:
        Container._resolve_interpolation_from_parse_tree = resolve  # type: ignore[method-assign]


def configs_in_loop(error: RecursionError) -> list[str]:
    """The configs whose defaults lists Hydra was expanding over and over, if that is the cause."""
    expanded = Counter(
        frame.f_locals["root"].node.get_config_path()
        for frame, _ in traceback.walk_tb(error.__traceback__)
        if frame.f_code.co_name == "_create_defaults_tree_impl"
    )
    return [name for name, count in expanded.items() if count > 1]
