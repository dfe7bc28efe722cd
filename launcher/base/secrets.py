"""Keep values that came from the environment, which may be tokens, out of messages."""

import os
from pathlib import Path

_SHORTEST = 6  # a shorter value would be found in ordinary words
_hidden: dict[str, str] = {}


def hide(value: str, label: str) -> None:
    """From now on, `redact` writes `label` for `value`, unless that only says where things are."""
    is_place = value in str(Path.cwd()) or os.path.isdir(value)  # noqa: PTH112 (any text)
    if len(value) >= _SHORTEST and not is_place:
        _hidden[value] = label


def redact(text: str) -> str:
    for value in sorted(_hidden, key=len, reverse=True):
        text = text.replace(value, _hidden[value])
    return text
