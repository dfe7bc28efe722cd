"""Remember how numbers were typed, for the arguments that turn out to be text.

YAML and Hydra parse `1.10` as 1.1, which would silently change a tag, a version or a file name.
Only the target's annotation says whether a key is text, and the target is known only once the
config has been composed. So the typed text of each number is recorded while files and overrides are
parsed, and `for_text_keys` later picks those to restore.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import yaml

from launcher.base.libraries import import_torch
from launcher.records.settings import Config, annotation_of
from launcher.targets import locate, parameters
from launcher.targets.conversion import is_text

Spellings = dict[tuple[str, float], str]
"""The text of each number, by its dotted key within its file, and its value."""

in_files: Spellings = {}
"""The spellings in the files that Hydra read for the config that it composed last."""

_NUMBER = re.compile(r"[+-]?(\d+(_\d+)*\.?\d*|\.\d+)([eE][+-]?\d+)?")


def in_yaml(node: yaml.Node | None, key: str = "") -> Spellings:
    """The spelling of each unquoted number in a parsed YAML document."""
    if isinstance(node, yaml.ScalarNode):
        is_number = not node.style and _NUMBER.fullmatch(node.value)
        return {(key, float(node.value)): node.value} if is_number else {}
    members = node.value if node else []
    children = (
        [(k.value, v) for k, v in members]
        if isinstance(node, yaml.MappingNode)
        else enumerate(members)
    )
    parts = (in_yaml(value, f"{key}.{name}".lstrip(".")) for name, value in children)
    return {number: text for part in parts for number, text in part.items()}


def of_job(written: Config, config: Config, overrides: list[str]) -> dict[str, str]:
    """For each dotted key whose number was not typed as Python prints it, what was typed."""
    known = dict(in_files)
    for override in overrides:
        key, _, value = override.partition("=")
        with suppress(yaml.YAMLError):  # Hydra's lists and mappings are nearly YAML's
            known |= in_yaml(yaml.compose(value.replace(":", ": ")), key.lstrip("+"))
    expressions = dict(_leaves(written))
    found = {}
    for key, value in _leaves(config):
        if type(value) in (int, float):
            # With `tag: ${version}`, the number was typed at `version`.
            source = re.fullmatch(r"\$\{([\w.]+)\}", str(expressions.get(key)))
            parts = (source[1] if source else key).split(".")
            # A file's keys lack the package that Hydra puts them in.
            texts = (known.get((".".join(parts[n:]), value)) for n in range(len(parts)))
            if (text := next(filter(None, texts), str(value))) != str(value):
                found[key] = text
    return found


def for_text_keys(config: Config, spellings: dict[str, str]) -> dict[str, str]:
    """The spellings whose keys are declared or annotated as text."""
    numbers = [key for key, _ in _leaves(config) if key in spellings]
    return {key: spellings[key] for key in numbers if is_text(_annotation(config, key))}


def _annotation(config: Config, key: str) -> Any:
    parts = key.split(".")
    if declared := annotation_of(".".join(parts[:2])):
        return declared
    node: Any = config
    target = argument = None
    for part in parts:
        if isinstance(node, dict) and "_target_" in node:
            target, argument = node["_target_"], part
        node = (
            node[int(part)]
            if isinstance(node, list)
            else {str(k): v for k, v in node.items()}[part]
        )
    if not isinstance(target, str) or target.startswith("torch."):
        return Any
    import_torch()
    parameter = parameters(locate(parts[0], target))[0].get(str(argument))
    return parameter.annotation if parameter else Any


def _leaves(node: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in node.items() if isinstance(node, dict) else enumerate(node):
        if "." in str(key):  # no dotted key can refer to it
            continue
        if isinstance(value, dict | list):
            yield from _leaves(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
