"""Check a composed config against the typed schema. This needs no torch."""

import typing
from typing import Any

from launcher.base.errors import Refusal, suggest
from launcher.runs.settings import SCALARS, SECTIONS, SHARED_KEYS, TOP_LEVEL
from launcher.values import convert

_FIELDS = {
    name: typing.get_type_hints(kind, include_extras=True) for name, kind in SECTIONS.items()
}


def typed(config: dict[str, Any]) -> dict[str, Any]:
    """A copy of `config` with its values in their declared types."""
    _check_keys("", config, TOP_LEVEL)
    result = {key: convert(key, config[key], kind) for key, kind in SCALARS.items()}
    for section, fields in _FIELDS.items():
        values = convert(section, config[section], dict)
        _check_keys(f"{section}.", values, tuple(fields))
        result[section] = {k: convert(f"{section}.{k}", values[k], fields[k]) for k in fields}
    for group, shared in SHARED_KEYS.items():
        node = result[group] = dict(convert(group, config[group], dict))
        for key, kind in shared.items():
            value = node.get(key)
            node[key] = None if value is None else convert(f"{group}.{key}", value, kind)

    if result["train"]["steps"] is None and result["train"]["epochs"] is None:
        raise Refusal("train.steps and train.epochs are both null.\nSet one of them.")
    if result["checkpoint"]["load"] and result["checkpoint"]["init_from"]:
        raise Refusal(
            "checkpoint.load and checkpoint.init_from are both set.\n"
            "Keep load to continue that run, or init_from to take only its weights."
        )
    return result


def _check_keys(prefix: str, node: dict[str, Any], known: tuple[str, ...]) -> None:
    for key in node:
        if key not in known:
            raise Refusal(
                f"{prefix}{key} is not a key of the config.\n{suggest(key, known, prefix)}"
            )
    for key in known:
        if key not in node:
            raise Refusal(f"the config lacks {prefix}{key}.\nIt can be changed, but not removed.")
