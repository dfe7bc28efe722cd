"""JSON that keeps the types of a Parquet file's columns. A shared cache must hold no pickle."""

import json
from collections.abc import Callable
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Any
from uuid import UUID

_TAG = "$launcher.typed_json"
_MICROSECOND = timedelta(microseconds=1)
# How each type is written and read. A datetime is also a date, so it comes first.
_CODECS: dict[type, tuple[Callable[[Any], Any], Callable[[Any], Any]]] = {
    datetime: (datetime.isoformat, datetime.fromisoformat),
    date: (date.isoformat, date.fromisoformat),
    time: (time.isoformat, time.fromisoformat),
    timedelta: (lambda span: span // _MICROSECOND, lambda count: count * _MICROSECOND),
    bytes: (bytes.hex, bytes.fromhex),
    Decimal: (str, Decimal),
    UUID: (str, UUID),
}
_READERS = {kind.__name__: read for kind, (_, read) in _CODECS.items()}


def dumps(value: Any) -> bytes:
    return json.dumps(value, default=_tagged).encode()


def loads(data: bytes) -> Any:
    return json.loads(data, object_hook=_untagged)


def can_store(value: Any) -> bool:
    try:
        dumps(value)
    except TypeError:
        return False
    return True


def _tagged(value: Any) -> dict[str, Any]:
    for kind, (write, _) in _CODECS.items():
        if isinstance(value, kind):
            return {_TAG: [kind.__name__, write(value)]}
    raise TypeError(f"a {type(value).__name__} cannot be stored")


def _untagged(found: dict[str, Any]) -> Any:
    if _TAG not in found:
        return found
    kind, value = found[_TAG]
    return _READERS[kind](value)
