"""What a hook does with its arguments, as its source code shows.

Gathering sharded weights, or a whole batch, takes all ranks, so it cannot wait until one rank's
hook asks for it. Doing it for every call would make a callback that only counts steps as slow as
one that reads every weight. Wherever the source leaves any doubt, the answer is "everything".
"""

import ast
import inspect
import textwrap
from collections.abc import Callable, Collection
from functools import cache
from typing import Any, NamedTuple

_OPAQUE = {"super", "locals", "vars", "eval", "exec"}


class Usage(NamedTuple):
    """How a hook uses one argument."""

    attributes: frozenset[str]  # that it reads or sets
    is_passed_on: bool  # whether it does anything else with it

    def is_only(self, attributes: Collection[str] = ()) -> bool:
        return not self.is_passed_on and self.attributes.issubset(attributes)


_EVERYTHING = Usage(frozenset(), True)


def usage_of(hook: Callable[..., Any], count: int) -> list[Usage]:
    """How a function, or a bound method, uses each of the `count` arguments that it is given."""
    is_bound = inspect.ismethod(hook)
    return _usage(getattr(hook, "__func__", hook), count + is_bound)[is_bound:]


@cache
def _usage(function: Callable[..., Any], count: int) -> list[Usage]:
    try:
        (definition,) = ast.parse(textwrap.dedent(inspect.getsource(function))).body
    except (OSError, TypeError, SyntaxError, ValueError):
        return [_EVERYTHING] * count
    if not isinstance(definition, ast.FunctionDef):
        return [_EVERYTHING] * count
    nodes = [node for statement in definition.body for node in ast.walk(statement)]
    owners = {id(node.value): node.attr for node in nodes if isinstance(node, ast.Attribute)}
    names = [node for node in nodes if isinstance(node, ast.Name)]
    if any(node.id in _OPAQUE for node in names):
        return [_EVERYTHING] * count

    def of(parameter: ast.arg | None) -> Usage:
        uses = [owners.get(id(n)) for n in names if parameter and n.id == parameter.arg]
        return Usage(frozenset(filter(None, uses)), None in uses)

    given = definition.args
    return list(map(of, [*given.posonlyargs, *given.args, *[given.vararg] * count][:count]))
