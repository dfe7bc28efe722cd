"""Keep values that came from the environment, which may be tokens, out of messages and files."""

import os
import re
from pathlib import Path

_SHORTEST = 6  # a shorter value would be found in ordinary words
_SECRET_NAME = re.compile(r"(^|_)(TOKEN|SECRET|PASSWORD|PASSWD|(API|ACCESS|PRIVATE)_?KEY)(_|$)")
_hidden: dict[str, str] = {}


def hide(value: str, label: str) -> None:
    """From now on, `redact` writes `label` for `value`, unless that only says where things are."""
    is_place = value in str(Path.cwd()) or os.path.isdir(value)  # noqa: PTH112 (any text)
    if len(value) >= _SHORTEST and not is_place:
        _hidden[value] = label


def hide_secret_variables() -> None:
    """Also hide the variables whose names mark them as secrets, which code may read by itself."""
    for name, value in os.environ.items():
        if _SECRET_NAME.search(name.upper()) and value not in _hidden:
            hide(value, f"${{oc.env:{name}}}")


def redact(text: str) -> str:
    for value in sorted(_hidden, key=len, reverse=True):
        text = text.replace(value, _hidden[value])
    return text


def reveal(text: str) -> str:
    """Undo `redact` with this process's values. A label that it does not know stays."""
    for value in sorted(_hidden, key=lambda value: -len(_hidden[value])):
        text = text.replace(_hidden[value], value)
    return text
