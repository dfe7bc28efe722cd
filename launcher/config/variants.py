"""Compose the jobs of a sweep quickly, given that most differ only in a few scalar values.

Hydra reads and merges every file again for each job. But once the groups' options are chosen, a
scalar override only sets one value, so a cached config can be updated in place.
"""

from collections.abc import Sequence
from functools import lru_cache

from hydra.core.override_parser.types import Override
from omegaconf import DictConfig, OmegaConf

from launcher.config import spellings
from launcher.config.compose import Composer
from launcher.config.errors import readable_errors
from launcher.config.hydra_internals import list_overrides
from launcher.config.overrides import normalise, parse

_MAX_CACHED = 256


class SweepComposer:
    """Returns what `Composer.compose` would. Each config is valid only until the next call."""

    def __init__(self, composer: Composer) -> None:
        self._composer = composer
        self._parse = lru_cache(4096)(lambda line: parse(normalise(line), composer.loader))
        self._is_group = lru_cache(None)(composer.loader.repository.group_exists)
        self._cache: dict[tuple[str | None, ...], tuple[DictConfig, spellings.Spellings]] = {}

    def compose(self, lines: Sequence[str]) -> DictConfig:
        if self._composer.uses_lightning_tree(lines):  # whose keys are not those of the result
            return self._composer.compose(list(lines))
        overrides = list(map(self._parse, lines))
        plain = [each for each in overrides if self._only_sets_a_value(each, overrides)]
        kind = tuple(o.get_key_element() if o in plain else o.input_line for o in overrides)
        if kind not in self._cache:
            config = self._composer.compose(list(lines))
            if len(self._cache) < _MAX_CACHED:
                self._cache[kind] = config, dict(spellings.in_files)
            return config
        config, in_files = self._cache[kind]
        spellings.in_files.clear()
        spellings.in_files.update(in_files)
        OmegaConf.set_readonly(config.hydra, None)  # `HydraConfig` may have made it read-only
        with readable_errors():
            config.hydra.runtime.output_dir = "???"
            for override in plain:
                OmegaConf.update(config, override.key_or_group, override.value())
            list_overrides(config, overrides)
        return config

    def _only_sets_a_value(self, override: Override, among: list[Override]) -> bool:
        key, value = f"{override.key_or_group}.", override.value()
        if override.is_delete() or override.package or override.is_hydra_override():
            return False
        if isinstance(value, dict | list) or "${" in str(value) or self._is_group(key[:-1]):
            return False
        # Where two overrides meet in one node, their order matters. A group's comes before both.
        others = (o.key_or_group for o in among if o is not override)
        keys = [f"{other}." for other in others if not self._is_group(other)]
        return not any(key.startswith(other) or other.startswith(key) for other in keys)
