"""Check a config value against a type annotation."""

import math
import types
import typing
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from launcher.base.errors import Refusal


@dataclass(frozen=True)
class Bound:
    """A limit on a number, for use in `Annotated`."""

    holds: Callable[[float], bool]
    text: str


Count = Annotated[int, Bound(lambda n: n >= 1, "of at least 1")]
Natural = Annotated[int, Bound(lambda n: n >= 0, "of at least 0")]
Positive = Annotated[float, Bound(lambda x: 0 < x < math.inf, "above 0")]
NonNegative = Annotated[float, Bound(lambda x: 0 <= x < math.inf, "of at least 0")]
Fraction = Annotated[float, Bound(lambda x: 0 <= x <= 1, "from 0 to 1")]

_NAMES: dict[Any, str] = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    Path: "a path",
    list: "a list",
    tuple: "a list",
    Sequence: "a list",
    dict: "a mapping",
    Mapping: "a mapping",
    type(None): "null",
}
_UNIONS = (typing.Union, types.UnionType)


def convert(key: str, value: Any, annotation: Any) -> Any:
    """`value` as the annotated type. Types that a config cannot express accept anything."""
    try:
        return _convert(value, annotation)
    except ValueError:
        # In its quotes, text that looks like a number shows why it is not one.
        shown = "null" if value is None else repr(value)
        raise Refusal(f"{key}={shown} is not valid: it must be {_describe(annotation)}.") from None


def _convert(value: Any, annotation: Any) -> Any:
    kind, arguments = typing.get_origin(annotation) or annotation, typing.get_args(annotation)
    if kind is Annotated:
        value = _convert(value, arguments[0])
        if all(bound.holds(value) for bound in arguments[1:] if isinstance(bound, Bound)):
            return value
    elif kind in _UNIONS:
        # The value's own type goes first, so that `str | int` leaves 5 a number.
        for option in sorted(arguments, key=lambda option: option is not type(value)):
            try:
                return _convert(value, option)
            except ValueError:
                continue
    elif kind is Literal:
        if any(type(value) is type(option) and value == option for option in arguments):
            return value
    elif kind in (list, tuple, Sequence):
        if isinstance(value, list | tuple):
            if kind is tuple:
                return tuple(value)
            return [_convert(item, arguments[0]) for item in value] if arguments else list(value)
    elif kind in (dict, Mapping):
        if isinstance(value, dict):
            return value
    elif kind in _NAMES:
        return _convert_scalar(value, kind)
    else:
        return value
    raise ValueError


def _convert_scalar(value: Any, kind: type) -> Any:
    number = isinstance(value, int | float) and not isinstance(value, bool)
    if type(value) is kind:
        return value
    if number and (kind in (float, str) or (kind is int and float(value).is_integer())):
        return kind(value)
    if kind is Path and isinstance(value, str):
        return Path(value)
    raise ValueError


def _describe(annotation: Any) -> str:
    kind, arguments = typing.get_origin(annotation) or annotation, typing.get_args(annotation)
    if kind is Annotated:
        bounds = [bound.text for bound in arguments[1:] if isinstance(bound, Bound)]
        return " ".join([_describe(arguments[0]), *bounds])
    if kind in _UNIONS:
        return ", or ".join(map(_describe, arguments))
    if kind is Literal:
        return "one of " + ", ".join(map(str, arguments))
    return _NAMES.get(kind, "an object")
