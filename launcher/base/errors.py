"""The errors that are shown without a traceback, and the exit statuses."""

from collections.abc import Iterable
from difflib import get_close_matches
from enum import IntEnum

from launcher.base.secrets import redact


class Exit(IntEnum):
    """The exit statuses of a command and of a rank."""

    OK = 0
    FAILED = 1
    REFUSED = 2
    STOPPED = 75  # EX_TEMPFAIL: try again later


class Refusal(Exception):
    """The request is invalid, so nothing starts. The message gives the cause, then the fix."""


class Unsupported(Refusal):
    """Options that are each valid cannot be combined. `skip_unsupported` skips such jobs."""


class Failure(Exception):
    """A run cannot go on, for a cause that the message explains better than a traceback."""


class Postponed(Exception):
    """Some jobs could not be submitted yet. The message says how to submit them later."""


def too_new(what: object, version: int, newest: int) -> Refusal:
    return Refusal(
        f"{what} has format {version}, and this launcher reads up to {newest}.\n"
        "Upgrade the launcher."
    )


def nearest(word: object, choices: Iterable[str]) -> str | None:
    matches = get_close_matches(str(word), list(choices), n=1)
    return matches[0] if matches else None


def suggest(word: object, choices: Iterable[str], prefix: str = "") -> str:
    """A sentence that names the choice nearest to `word`, or all of them if none is near."""
    choices = list(choices)
    if match := nearest(word, choices):
        return f"Did you mean {prefix}{match}?"
    return f"Choose from: {', '.join(choices)}." if choices else "There are none to choose from."


def some(names: Iterable[str], most: int = 5) -> str:
    """The first few names, for a message."""
    names = list(names)
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest


def labelled(label: str, message: object) -> str:
    """`label: message`, with secrets redacted and later lines aligned under the first."""
    return f"{label}: " + redact(str(message)).strip().replace("\n", "\n" + " " * (len(label) + 2))
