"""The conditions by which `runs` chooses runs, such as `optimizer.lr<0.01` or `state=failed`."""

import math
import operator
import re
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime, timedelta, timezone
from fnmatch import fnmatchcase
from typing import Any

from launcher.base.errors import Refusal
from launcher.reports.table import as_typed

_CONDITION = re.compile(r"\+*([^=<>!]+)(!=|<=|>=|=|<|>)(.*)", re.DOTALL)
_ORDERS: dict[str, Callable[[float, float], bool]] = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
_UNITS = {"m": "minutes", "h": "hours", "d": "days", "w": "weeks"}
MISSING = object()  # the value of a key that a run does not have


@dataclass(frozen=True)
class Condition:
    """`=` and `!=` take a list of values or glob patterns, and the other operators one number."""

    key: str
    operator: str
    values: tuple[str, ...]

    @classmethod
    def parse(cls, text: str) -> "Condition | None":
        """None if the text has no operator."""
        if not (match := _CONDITION.fullmatch(text)):
            return None
        key, relation, value = (part.strip() for part in match.groups())
        if relation in _ORDERS and _number(value) is None:
            raise Refusal(f"{text} compares with {value or 'nothing'}.\nGive a number.")
        if len(value) > 1 and value[0] == value[-1] and value[0] in "'\"":
            return cls(key, relation, (value[1:-1],))
        return cls(key, relation, (value,) if value.startswith("[") else tuple(value.split(",")))

    def holds_for(self, value: Any) -> bool:
        text = None if value is MISSING else as_typed(value)
        if self.operator in _ORDERS:
            number = None if text is None else _number(text)
            return number is not None and _ORDERS[self.operator](number, float(self.values[0]))
        is_equal = text is not None and any(_matches(text, wanted) for wanted in self.values)
        return is_equal == (self.operator == "=")


def _matches(text: str, wanted: str) -> bool:
    if (number := _number(wanted)) is not None:
        return number == _number(text)
    if wanted.lower() in ("true", "false", "null"):
        return text == wanted.lower()
    return text == wanted or ("*" in wanted and fnmatchcase(text, wanted))


def _number(text: str) -> float | None:
    try:
        number = float(text)
    except ValueError:
        return None
    return None if math.isnan(number) else number


def moment_of(flag: str, text: str) -> datetime:
    """An age such as `7d`, or a date and perhaps a time, in the user's own time zone."""
    try:
        if match := re.fullmatch(r"(\d+(?:\.\d+)?)([mhdw])", text):
            return datetime.now(timezone.utc) - timedelta(**{_UNITS[match[2]]: float(match[1])})
        return datetime.fromisoformat(text).astimezone()
    except (ValueError, OverflowError):
        raise Refusal(
            f"{flag} {text} is neither an age nor a date.\nWrite 30m, 12h, 7d, 2w or 2026-01-31."
        ) from None
