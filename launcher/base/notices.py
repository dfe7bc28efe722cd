"""Notices: warnings that do not stop a run. They are printed, and kept in its record."""

from collections.abc import Iterator
from contextlib import contextmanager

from launcher.base.secrets import redact

_collectors: list[list[str]] = []


def notice(message: str) -> None:
    """Add a message to the innermost `collecting` list, if there is one. Repeats are dropped."""
    if _collectors and (message := redact(message)) not in _collectors[-1]:
        _collectors[-1].append(message)


@contextmanager
def collecting(into: list[str]) -> Iterator[list[str]]:
    """Append the notices that are given inside the block to `into`."""
    _collectors.append(into)
    try:
        yield into
    finally:
        _collectors.pop()
