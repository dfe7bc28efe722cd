"""Notices tell the user something that they should know about a run that still goes on."""

from collections.abc import Iterator
from contextlib import contextmanager

from launcher.base.secrets import redact

_collectors: list[list[str]] = []


def notice(message: str) -> None:
    """Hand a notice to whoever is collecting them. A repeated one is kept once."""
    if _collectors and (message := redact(message)) not in _collectors[-1]:
        _collectors[-1].append(message)


@contextmanager
def collecting(into: list[str]) -> Iterator[list[str]]:
    """Add the notices that are given meanwhile to a list."""
    _collectors.append(into)
    try:
        yield into
    finally:
        _collectors.pop()
