"""Keep config values that came from environment variables, which may be secrets, private.

Only the run's owner can read the values. Every other file, logger and printout shows the
`${oc.env:...}` expression in their place.
"""

import copy
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import reduce
from operator import getitem
from typing import Any, NamedTuple

from launcher.base.secrets import hide

Keys = list[str | int]


class Private(NamedTuple):
    """A config value that came from the environment: where it is, and its original expression."""

    path: Keys  # the keys that lead to it in the config, or through `hydra` to a job's variable
    expression: str


ENVIRONMENT: Keys = ["hydra", "job", "env_set"]


def value_at(config: Mapping[str, Any], path: Keys) -> Any:
    """Return the value at `path`, or None if there is none."""
    with suppress(LookupError, TypeError):
        return reduce(getitem, path, config)  # type: ignore[arg-type]
    return None


def with_values_at(config: Mapping[str, Any], values: Iterable[tuple[Keys, Any]]) -> dict[str, Any]:
    """Copy `config`, and replace the values at those of the given paths that exist in it."""
    result = copy.deepcopy(dict(config))
    for path, value in values:
        if value_at(result, path) is not None:
            value_at(result, path[:-1])[path[-1]] = value
    return result


def hide_values(config: Mapping[str, Any], private: Sequence[Private]) -> None:
    """Redact the values, and the variables that they came from, in this process's messages."""
    for path, expression in private:
        if isinstance(value := value_at(config, path), str):
            hide(value, expression)
        for name in re.findall(r"oc\.env:\s*(\w+)", expression):
            hide(os.environ.get(name, ""), f"${{oc.env:{name}}}")
