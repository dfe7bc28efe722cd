"""Config values that came from the environment. Only a run's owner can read those.

Every other file, logger and printout has the expression that the value was resolved from.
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
    """One such value."""

    path: Keys  # the keys that lead to it in the config, or through `hydra` to a job's variable
    expression: str


ENVIRONMENT: Keys = ["hydra", "job", "env_set"]


def value_at(config: Mapping[str, Any], path: Keys) -> Any:
    """None where the config has no such value."""
    with suppress(LookupError, TypeError):
        return reduce(getitem, path, config)  # type: ignore[arg-type]
    return None


def with_values_at(config: Mapping[str, Any], values: Iterable[tuple[Keys, Any]]) -> dict[str, Any]:
    """A copy of `config` with other values in those of the places that it has."""
    result = copy.deepcopy(dict(config))
    for path, value in values:
        if value_at(result, path) is not None:
            value_at(result, path[:-1])[path[-1]] = value
    return result


def hide_values(config: Mapping[str, Any], private: Sequence[Private]) -> None:
    """Keep them out of this process's messages, and so the variables that they were made from."""
    for path, expression in private:
        if isinstance(value := value_at(config, path), str):
            hide(value, expression)
        for name in re.findall(r"oc\.env:\s*(\w+)", expression):
            hide(os.environ.get(name, ""), f"${{oc.env:{name}}}")
