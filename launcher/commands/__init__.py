"""The command line. Each command is a module, imported only when it is used."""

import importlib
import os
import signal
import sys

from launcher.base import descriptors
from launcher.base.errors import Exit, Failure, Postponed, Refusal, labelled, suggest
from launcher.base.files import describe_disk_error
from launcher.base.libraries import importing
from launcher.base.shipped import VERSION
from launcher.commands import outcome

COMMANDS = (
    "status",
    "logs",
    "cancel",
    "resume",
    "evaluate",
    "report",
    "verify",
    "estimate",
    "doctor",
    "prepare",
    "init",
)


def main(argv: list[str] | None = None) -> int:
    """Run a command and return its exit status. Expected errors are printed without a traceback."""
    arguments = sys.argv[1:] if argv is None else argv
    outcome.attach()
    try:
        return _dispatch(arguments)
    except (Refusal, Failure) as error:
        outcome.report(error=error)
        print(labelled("error", error), file=sys.stderr)
        return Exit.REFUSED if isinstance(error, Refusal) else Exit.FAILED
    except Postponed as error:
        print(error)
        return Exit.STOPPED
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:  # as in `logs | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except OSError as error:
        if not (message := describe_disk_error(error)):
            raise
        print(labelled("error", message), file=sys.stderr)
        return Exit.FAILED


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
