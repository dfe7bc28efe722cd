"""Rank 0's output of metrics: metrics.jsonl, the loggers, the rank's log and run.json."""

import threading
from contextlib import suppress
from typing import Any

from launcher.loggers.lifecycle import RunLoggers
from launcher.records.metrics import MetricsFile, Row
from launcher.records.plan import Plan
from launcher.reports.table import cell
from launcher.training.metrics.media import MediaLog
from launcher.training.state import TrainerState

_RECORD_SECONDS = 0.5
_NOT_PRINTED = ("items_per_s", "data_wait", "peak_memory")


class MetricsWriter:
    """Writes the `Reporter`'s rows. A thread of its own keeps run.json up to date."""

    def __init__(
        self, plan: Plan, state: TrainerState, media: MediaLog, loggers: RunLoggers
    ) -> None:
        self.error: OSError | None = None
        self._plan = plan
        self._state = state
        self._fields: dict[str, Any] = {}
        self.metrics = MetricsFile(plan.run.metrics, state.step)
        self.metrics.catch_up(state.unlogged)
        state.unlogged = []
        self._loggers = loggers
        loggers.start(state.step)
        media.continue_from(state.step)
        media.on_written = loggers.log_file
        self._save_record()
        # Replacing run.json can take milliseconds on a shared disk, so the loop does not wait.
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._keep_record, daemon=True)
        self._thread.start()

    def write(self, row: Row, fields: dict[str, Any]) -> None:
        try:
            if not self.error:
                self.metrics.append(row)
        except OSError as error:
            self.error, error.filename = error, str(self._plan.run.metrics)
        if self.error:
            self._state.unlogged.append(row)
        print(", ".join(f"{name} {cell(row[name])}" for name in row if name not in _NOT_PRINTED))
        self._fields = {**self._fields, **fields}
        self._loggers.log(row)

    def close(self) -> None:
        """The loggers stay open, since the run may yet fail in its export."""
        self._closing.set()
        self._thread.join()
        with suppress(OSError):  # a full disk has been reported by now, with its cause
            self._save_record()
            self.metrics.close()

    def _keep_record(self) -> None:
        written = None
        while not self._closing.wait(_RECORD_SECONDS):
            current = (self._state.step, self._state.metrics, len(self._plan.notices))
            if current != written:
                written = current
                with suppress(OSError):
                    self._save_record()

    def _save_record(self) -> None:
        state = self._state
        self._plan.run.update(
            step=state.step,
            updates=state.updates,
            metrics={name: value for name, value in state.metrics.items() if name != "step"},
            notices=list(self._plan.notices),
            **self._fields,
        )
