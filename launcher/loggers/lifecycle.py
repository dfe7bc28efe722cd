"""Open a run's loggers, and make sure that they learn how it has ended.

A file in the run's folder has the state that they were last told. If rank 0 dies before it can
tell them, its supervisor sees that from the file, and tells them in its place.
"""

from contextlib import suppress
from pathlib import Path

from launcher.base.files import read_bytes, write_text
from launcher.loggers.base import Logger
from launcher.loggers.several import Several
from launcher.records.folder import RunFolder
from launcher.records.plan import Plan
from launcher.records.record import State
from launcher.records.stored import redacted


class RunLoggers(Several):
    """The loggers that a plan has chosen. Until `start`, and after `finish`, there are none."""

    def __init__(self, plan: Plan) -> None:
        super().__init__()
        self._plan, self._is_open = plan, False

    def start(self, step: int) -> None:
        plan = self._plan
        logger = plan.settings.logger.build(Logger)
        if type(logger) is Logger:
            _told(plan.run).unlink(missing_ok=True)
            return
        alone = {plan.choices["logger"]: logger}
        self.loggers = logger.loggers if isinstance(logger, Several) else alone
        self._is_open = True
        write_text(_told(plan.run), "running")
        self.open(plan.run.path, redacted(plan).asked, step)

    def finish(self, state: State) -> None:
        if not self._is_open:
            return
        run, notices, self._is_open = self._plan.run, self._plan.notices, False
        if state == "stopped" and run.load().cancel_requested:
            state = "cancelled"
        known = len(notices)
        self.end(state)
        self.close()
        self.loggers = {}
        with suppress(OSError):  # a full disk has been reported by now, with its cause
            write_text(_told(run), state)
            if new := notices[known:]:
                with run.editing() as record:
                    record.notices += new

    def __enter__(self) -> "RunLoggers":
        return self

    def __exit__(self, *_: object) -> None:
        """Only an error leaves the block before `finish` has been called."""
        self.finish("failed")


def untold_state(run: RunFolder) -> State | None:
    """For a run whose ranks have ended: its state, if its loggers believe in another."""
    try:
        told = read_bytes(_told(run)).decode()
    except OSError:
        return None
    record = run.load()
    state: State = "stopped" if record.is_active else record.state  # it waits for other nodes
    return None if told == state else state


def _told(run: RunFolder) -> Path:
    return run.private / "loggers-told"
