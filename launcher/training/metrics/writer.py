"""Rank 0's output of metrics: metrics.jsonl, the logger, the rank's log and run.json."""

import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from launcher.base.notices import notice
from launcher.loggers import Logger
from launcher.records.metrics import MetricsFile, Row
from launcher.records.plan import Plan
from launcher.records.stored import redacted
from launcher.reports.table import cell
from launcher.training.metrics.media import MediaLog
from launcher.training.state import TrainerState

_RECORD_SECONDS = 0.5
_NOT_PRINTED = ("items_per_s", "data_wait", "peak_memory")


class MetricsWriter:
    """Writes the `Reporter`'s rows. A thread of its own keeps run.json up to date."""

    def __init__(self, plan: Plan, state: TrainerState, media: MediaLog) -> None:
        self.error: OSError | None = None
        self._plan = plan
        self._state = state
        self._fields: dict[str, Any] = {}
        self.metrics = MetricsFile(plan.run.metrics, state.step)
        self.metrics.catch_up(state.unlogged)
        state.unlogged = []
        self._logger: Logger | None = plan.settings.logger.build(Logger)
        public = redacted(plan).asked
        self._tell_logger(lambda logger: logger.open(plan.run.path, public, state.step))
        media.continue_from(state.step)
        media.on_written = lambda *file: self._tell_logger(lambda logger: logger.log_file(*file))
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
        self._tell_logger(lambda logger: logger.log(row))

    def close(self, has_failed: bool) -> None:
        self._closing.set()
        self._thread.join()
        if has_failed:
            self._tell_logger(lambda logger: logger.fail())
        self._tell_logger(lambda logger: logger.close())
        self._logger = None
        with suppress(OSError):  # a full disk has been reported by now, with its cause
            self._save_record()
            self.metrics.close()

    def _tell_logger(self, call: Callable[[Logger], None]) -> None:
        try:
            if self._logger:
                call(self._logger)
        except Exception as error:
            traceback.print_exc()
            self._logger = None
            notice(
                f"{self._plan.choice('logger')} failed and is now off ({error!r}). "
                "Training goes on, and metrics.jsonl is complete."
            )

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
