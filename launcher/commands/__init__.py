"""The command line. Each command is a module, imported only when it is used."""

import importlib
import sys

from launcher.base import descriptors
from launcher.base.errors import Exit, Refusal, suggest
from launcher.base.libraries import importing
from launcher.base.shipped import VERSION
from launcher.commands import outcome
from launcher.commands.exits import exit_status_of

COMMANDS = (
    "runs",
    "status",
    "logs",
    "cancel",
    "resume",
    "extend",
    "rerun",
    "evaluate",
    "predict",
    "export",
    "diff",
    "report",
    "verify",
    "estimate",
    "doctor",
    "prepare",
    "init",
)


def main(argv: list[str] | None = None) -> int:
    """Run a command and return its exit status."""
    outcome.attach()
    return exit_status_of(lambda: _dispatch(sys.argv[1:] if argv is None else argv))


def _dispatch(arguments: list[str]) -> int:
    first = arguments[0] if arguments else ""
    if "--version" in arguments:
        print(f"launcher {VERSION}")
        return Exit.OK
    if first.isalpha() and first not in COMMANDS:
        raise Refusal(f"{first} is neither a command nor key=value.\n{suggest(first, COMMANDS)}")
    name, rest = (first, arguments[1:]) if first in COMMANDS else ("train", arguments)
    with importing():
        command = importlib.import_module(f"{__name__}.{name}")
    descriptors.record_baseline()
    status: int = command.main(rest)
    return status
