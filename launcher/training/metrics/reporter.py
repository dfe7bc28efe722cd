"""Turn steps and evaluations into rows of metrics."""

import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from launcher.data.sources import Cursor
from launcher.loggers.lifecycle import RunLoggers
from launcher.records.metrics import Row, finite_or_none
from launcher.records.plan import Plan
from launcher.running import STEP_COLUMNS
from launcher.training.metrics.media import MediaLog
from launcher.training.metrics.reducer import MetricReducer
from launcher.training.metrics.writer import MetricsWriter
from launcher.training.results import StepResult, UpdateResult
from launcher.training.runner import ModelRunner
from launcher.training.state import TrainerState
from launcher.training.sync import GlobalBatchInfo

_RECENT_ROWS = 1000


@dataclass
class _Window:
    """The steps since the last row, from which its throughput is computed."""

    began: float
    seconds_waited_before: float = 0.0
    samples: int = 0
    items: float = 0.0
    flops: float = 0.0


class Reporter:
    """Makes a metrics row of each logged step and each evaluation.

    Every rank has one, since a row's means are over all ranks. Only rank 0 writes, but all keep
    the `recent_rows`, in case it is lost before it has. `seconds_waited` gives the time that has
    been spent waiting for data so far, and `data_metrics` is `Source.metrics`.
    """

    def __init__(
        self,
        plan: Plan,
        runner: ModelRunner,
        state: TrainerState,
        media: MediaLog,
        loggers: RunLoggers,
        reducer: MetricReducer,
        seconds_waited: Callable[[], float] = float,
        data_metrics: Callable[[Cursor], Row] = lambda _: {},
    ) -> None:
        self._runner, self._state, self._seconds_waited = runner, state, seconds_waited
        self.has_failed = False  # on another rank, so that this one has no error to raise
        self.recent_rows: deque[Row] = deque(maxlen=_RECENT_ROWS)
        self._settings, self._reducer, self._data_metrics = plan.train, reducer, data_metrics
        self._window = _Window(time.perf_counter())
        self._samples, self._seconds = 0, 0.0
        self._result: StepResult | None = None  # of the latest step, until its row is written
        self._metrics: Row | None = None  # of that step, once they have been reduced
        self._added: dict[str, float] = {}  # by `context.log`, for the next row
        self._writer = (
            MetricsWriter(plan, state, media, loggers) if runner.world.rank == 0 else None
        )
        logged = runner.world.broadcast(self._writer and self._writer.metrics.of_step) or {}
        self.evaluation_from_log = {k: v for k, v in logged.items() if k.startswith("eval_")}

    @property
    def error(self) -> OSError | None:
        """Why metrics.jsonl could not be written. The run is to save, and then fail with it."""
        return self._writer.error if self._writer else None

    @contextmanager
    def off_the_clock(self) -> Iterator[None]:
        """Time spent here does not count against the training speed."""
        began = time.perf_counter()
        yield
        self._window.began += time.perf_counter() - began

    def add_step(self, result: StepResult, batch: GlobalBatchInfo) -> None:
        """Take note of a completed step. This neither reads the device nor communicates."""
        window, runner = self._window, self._runner
        self._result, self._metrics = result, None
        window.samples += batch.samples
        window.items += batch.weight
        if runner.peak_flops:
            window.flops += (
                runner.flops.per_item(result.updates) * batch.weight / runner.world.data.size
            )

    def add_values(self, values: dict[str, float]) -> None:
        self._added |= values

    def step_metrics(self) -> Row:
        """The latest step's values over the global batch. All ranks must make the first call."""
        assert self._result
        if self._metrics is None:
            updates = self._result.updates.items()
            means = {name: self._reducer.means(name, each.metrics) for name, each in updates}
            state = self._state
            counts = {} if state.items is None else {"items_seen": state.items}
            more = counts | self._data_metrics(state.cursor) | self._result.norms
            row = _step_row(state.step, self._result, means)
            self._metrics = row | {name: more[name] for name in more if name not in row}
        return self._metrics

    def log_step(self) -> None:
        """Write the latest step's row, if one is due. All ranks must call it."""
        if self._is_row_due():
            self._write_step(self.step_metrics())
            self._result = None

    def log_alone(self, values: dict[str, float]) -> bool:
        """Write what is due, with these values. False if that would take the other ranks."""
        self.add_values(values)
        if self._result and self._is_row_due():
            if any(each.metrics.reduced is None for each in self._result.updates.values()):
                return False
            self.log_step()
        return True

    def _is_row_due(self) -> bool:
        if (result := self._result) is None:
            return False
        state = self._state
        is_due = self._settings.logs_at(state.step, state.last_step) or state.stop_reason
        return bool(is_due or self._added or len(result.updated) < len(result.updates))

    def _write_step(self, metrics: Row) -> None:
        runner, window, added, self._added = self._runner, self._window, self._added, {}
        now, waited = time.perf_counter(), self._seconds_waited()
        seconds, self._window = now - window.began, _Window(now, waited)
        self._samples += window.samples
        self._seconds += seconds
        row = {name: metrics[name] for name in metrics if name in STEP_COLUMNS} | {
            "samples_per_s": window.samples / seconds,
            "items_per_s": window.items / seconds,
            "data_wait": (waited - window.seconds_waited_before) / seconds,
            "peak_memory": runner.hardware.peak_memory(),
        }
        if (peak := runner.peak_flops) and window.flops:
            row |= {"tflops": window.flops / seconds / 1e12, "mfu": window.flops / seconds / peak}
        # A value of the user's own takes the place of the count, whose name is not reserved.
        taken = added.keys() & {"items_seen"}
        for name, value in (
            *((n, v) for n, v in metrics.items() if n not in taken),
            *added.items(),
        ):
            if name not in STEP_COLUMNS:
                row[f"train_{name}" if name in row else name] = value
        fields: dict[str, Any] = {
            "logged_step": row["step"],
            "samples_per_s": self._samples / self._seconds,
        }
        if dtype := runner.compute_dtype:
            fields["compute_dtype"] = str(dtype).removeprefix("torch.")
        self._write(row, fields | {"slow_ranks": self._reducer.slow_ranks})

    def _write(self, row: Row, fields: dict[str, Any]) -> None:
        self.recent_rows.append(row := finite_or_none(row))
        self._state.metrics = {**self._state.metrics, **row}
        if self._writer:
            self._writer.write(row, fields)

    def log_results(self, metrics: dict[str, float]) -> None:
        """Write a further row for the current step, such as that of an evaluation."""
        if metrics:
            self._write({"step": self._state.step, **metrics}, {})

    def log_added_values(self) -> None:
        """Write a row of what `context.log` was given after the step's own row."""
        added, self._added = self._added, {}
        self.log_results(added)

    def sync(self) -> None:
        """Flush metrics.jsonl to the disk."""
        if self._writer and not self.error:
            self._writer.metrics.sync()

    def __enter__(self) -> "Reporter":
        return self

    def __exit__(self, *_: object) -> None:
        if self._writer:
            self._writer.close()


def _step_row(step: int, result: StepResult, means: dict[str, dict[str, float]]) -> Row:
    """With several phases, the unprefixed values are those of the first one that was due."""
    first = next((_numbers(result.updates[phase], means[phase]) for phase in means), {})
    row = {"step": step, **first, "skipped": result.skipped}
    for phase, update in result.updates.items():
        own = _numbers(update, means[phase]) if phase else {}
        # A recipe's metric cannot take the place of ours, nor pass for an evaluation's.
        for name, value in ((n, v) for n, v in means[phase].items() if n != "loss"):
            own[f"train_{name}" if name in own else name] = value
        for name, value in own.items():
            key = f"{phase}_{name}" if phase else name
            row[f"train_{key}" if key in row or key.startswith("eval_") else key] = value
    return row


def _numbers(update: UpdateResult, means: dict[str, float]) -> Row:
    return {
        "loss": means.get("loss"),
        "grad_norm": update.grad_norm,
        "lr": update.lr,
        "loss_scale": update.loss_scale,
        "skipped": update.skipped,
    }
