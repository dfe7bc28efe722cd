"""Check a config value against a type annotation, with pydantic."""

import math
import types
import typing
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal

from annotated_types import Ge, Gt, Le, Lt

from launcher.base.errors import Refusal

_NAMES: dict[Any, str] = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    Path: "a path",
    **dict.fromkeys((list, tuple, Sequence), "a list"),
    **dict.fromkeys((dict, Mapping), "a mapping"),
    type(None): "null",
}
_BOUNDS = {Ge: "of at least", Gt: "above", Le: "at most", Lt: "below"}
_UNIONS = (typing.Union, types.UnionType)


def convert(key: str, value: Any, annotation: Any) -> Any:
    """`value` as the annotated type. Types that a config cannot express accept anything."""
    from pydantic import ValidationError

    try:
        return _adapter(_lenient(annotation)).validate_python(value)
    except ValidationError:
        shown = "null" if value is None else repr(value)  # quotes show why '2' is not a number
        raise Refusal(f"{key}={shown} is not valid: it must be {_describe(annotation)}.") from None


def is_text(annotation: Any) -> bool:
    """Whether a number that is given for this annotation would be taken as text."""
    for number, text in ((0.5, "0.5"), ([0.5], ["0.5"])):
        try:
            return bool(convert("", number, annotation) == text)
        except Refusal:
            continue
    return False


@cache
def _adapter(annotation: Any) -> Any:
    from pydantic import ConfigDict, TypeAdapter

    return TypeAdapter(annotation, config=ConfigDict(strict=True))


def _lenient(annotation: Any) -> Any:
    """The annotation for strict validation, in which '2' is no number and 1 is not true.

    Numbers alone are coerced: 1e3 may stand for a whole number, and 7 for text.
    """
    from pydantic import WrapValidator

    return Annotated[_checkable(annotation), WrapValidator(_coerce_number)]


def _coerce_number(value: Any, validate: Callable[[Any], Any]) -> Any:
    if type(value) not in (int, float):
        return validate(value)
    for candidate in (value, int(value) if float(value).is_integer() else value):
        with suppress(ValueError):
            return validate(candidate)
    return validate(str(value))


def _checkable(annotation: Any) -> Any:
    """An annotation reduced to the parts that a config's value can be checked against."""
    from pydantic import AfterValidator, Strict

    kind, arguments = typing.get_origin(annotation) or annotation, typing.get_args(annotation)
    if kind is Annotated:
        bounds = [bound for bound in arguments[1:] if type(bound) in _BOUNDS]
        return (
            Annotated[(_checkable(arguments[0]), *bounds)] if bounds else _checkable(arguments[0])
        )
    if kind in _UNIONS:
        return typing.Union[tuple(map(_checkable, arguments))]  # noqa: UP007
    if kind in (list, Sequence):
        return types.GenericAlias(list, _lenient(arguments[0]) if arguments else Any)
    if kind is tuple:
        return Annotated[list[Any], AfterValidator(tuple)] | tuple
    if kind in (dict, Mapping):
        return dict
    if kind is Path:
        return Annotated[Path, Strict(False)]
    return annotation if kind is Literal or kind in _NAMES else Any


def _describe(annotation: Any) -> str:
    kind, arguments = typing.get_origin(annotation) or annotation, typing.get_args(annotation)
    if kind is Annotated:
        bounds = [(type(b), getattr(b, type(b).__name__.lower(), None)) for b in arguments[1:]]
        words = [f"{_BOUNDS[b]} {n}" for b, n in bounds if b in _BOUNDS and n != math.inf]
        first, *others = _describe(arguments[0]).split(", or ")
        return ", or ".join([f"{first} {' and '.join(words)}".strip(), *others])
    if kind in _UNIONS:
        return ", or ".join(map(_describe, arguments))
    if kind is Literal:
        return "one of " * (len(arguments) > 1) + ", ".join(map(str, arguments))
    return _NAMES.get(kind, "an object")
