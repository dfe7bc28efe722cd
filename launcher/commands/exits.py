"""Turn the errors that a command expects into a message and an exit status."""

import os
import signal
import sys
from collections.abc import Callable

from launcher.base.errors import Exit, Failure, Postponed, Refusal, labelled
from launcher.base.files import describe_disk_error
from launcher.commands import outcome


def exit_status_of(command: Callable[[], int]) -> int:
    """Run a command. Expected errors are printed without a traceback."""
    try:
        return command()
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
