"""Tell a run's loggers how it has ended, if rank 0 could not, as when it was killed.

Both functions yield while they wait, as a `Supervisor` does.
"""

import os
import signal
import sys
import time
import traceback
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from typing import NoReturn

from launcher.base.secrets import hide_secret_variables
from launcher.loggers.lifecycle import RunLoggers, untold_state
from launcher.records.folder import RunFolder
from launcher.records.metrics import read_rows
from launcher.records.plan import Plan
from launcher.records.record import State

_PATIENCE_SECONDS = 60.0


def tell_loggers(plan: Plan) -> Iterator[None]:
    """A child does it, since a logger may hang, and its threads would make later forks unsafe."""
    if not (state := untold_state(plan.run)):
        return
    sys.stdout.flush()
    sys.stderr.flush()
    if not (pid := os.fork()):
        _tell(plan, state)
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while not os.waitpid(pid, os.WNOHANG)[0]:
        if time.monotonic() > deadline:
            os.kill(pid, signal.SIGKILL)
        yield
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)  # whatever a logger has started


def wait_for_leader(run: RunFolder) -> Iterator[None]:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while untold_state(run) and time.monotonic() < deadline:
        resume_at = time.monotonic() + 1
        while time.monotonic() < resume_at:
            yield


def _tell(plan: Plan, state: State) -> NoReturn:
    try:
        os.setpgid(0, 0)
        log = os.open(plan.run.log(0), os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        os.dup2(log, 1)
        os.dup2(log, 2)
        sys.stdout, sys.stderr = (os.fdopen(fd, "w", 1, "utf-8", closefd=False) for fd in (1, 2))
        os.environ.update(plan.environment)
        hide_secret_variables()
        from launcher.records.entering import enter

        enter(plan)
        last_row = deque(read_rows(plan.run.metrics), maxlen=1)
        loggers = RunLoggers(plan)
        loggers.start(last_row[0]["step"] if last_row else 0)
        loggers.finish(state)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(0)
