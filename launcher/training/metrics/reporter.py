"""Turn what happens in the loop into metrics rows, logger calls and the run's record."""

import threading
import time
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from launcher.base.notices import notice
from launcher.loggers import Logger
from launcher.reports.table import cell
from launcher.runs.metrics import MetricsFile, Row, finite_or_none
from launcher.runs.plan import Plan
from launcher.runs.stored import redacted
from launcher.training.metrics.media import MediaLog
from launcher.training.runner import ModelRunner
from launcher.training.state import TrainerState
from launcher.training.step import StepResult
from launcher.training.update import UpdateResult

_RECORD_SECONDS = 0.5
_NOT_PRINTED = ("items_per_s", "data_wait", "peak_memory")


@dataclass
class _Window:
    """The steps since the last row."""

    began: float
    samples: int = 0
    items: float = 0.0
    waited: float = 0.0
    flops: float = 0.0


class Reporter:
    """Makes a metrics row of each logged step and each evaluation.

    Every rank has one, since a row's means are over all ranks. Only rank 0 writes.
    """

    def __init__(
        self, plan: Plan, runner: ModelRunner, trainer_state: TrainerState, media: MediaLog
    ) -> None:
        self._runner = runner
        self.has_failed = False  # on another rank, so that this one has no error to raise
        self._every = plan.train.log_every
        self._window = _Window(time.perf_counter())
        self._samples, self._seconds = 0, 0.0
        self._names: dict[str, list[str]] = defaultdict(list)  # of each phase's means
        self._writer = _Writer(plan, trainer_state, media) if runner.world.rank == 0 else None
        logged = runner.world.broadcast(self._writer and self._writer.metrics.of_step) or {}
        self.logged_evaluation = {k: v for k, v in logged.items() if k.startswith("eval_")}

    @property
    def error(self) -> OSError | None:
        """Why metrics.jsonl could not be written. The run is to save, and then fail with it."""
        return self._writer.error if self._writer else None

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Time spent here counts as waiting for data."""
        began = time.perf_counter()
        yield
        self._window.waited += time.perf_counter() - began

    @contextmanager
    def off_the_clock(self) -> Iterator[None]:
        """Time spent here does not count against the training speed."""
        began = time.perf_counter()
        yield
        self._window.began += time.perf_counter() - began

    def step(
        self, trainer_state: TrainerState, outcomes: StepResult, samples: int, items: float
    ) -> None:
        window, step = self._window, trainer_state.step
        window.samples += samples
        window.items += items
        window.flops += sum(outcome.flops for outcome in outcomes.phases.values())
        has_skipped = any(outcome.skipped for outcome in outcomes.phases.values())
        if step % self._every and step not in (1, trainer_state.last_step) and not has_skipped:
            return
        data = self._runner.world.data
        means = {p: each.means.across(data, self._names[p]) for p, each in outcomes.phases.items()}
        now = time.perf_counter()
        seconds, self._window = now - window.began, _Window(now)
        if self._writer is None:
            return
        self._samples += window.samples
        self._seconds += seconds
        row = {
            "step": step,
            # With several phases, these are the first one's of this step.
            **next((_numbers(outcomes.phases[name], means[name]) for name in means), {}),
            "skipped": outcomes.skipped,
            "samples_per_s": window.samples / seconds,
            "items_per_s": window.items / seconds,
            "data_wait": window.waited / seconds,
            "peak_memory": self._runner.hardware.peak_memory(),
        }
        if (peak := self._runner.peak_flops) and window.flops:
            row |= {"tflops": window.flops / seconds / 1e12, "mfu": window.flops / seconds / peak}
        for phase, outcome in outcomes.phases.items():
            prefix = f"{phase}_" * bool(phase)
            own = _numbers(outcome, means[phase]) if phase else {}
            # A recipe's metric cannot take the place of ours, nor pass for an evaluation's.
            for name, value in ((n, v) for n, v in means[phase].items() if n != "loss"):
                own[f"train_{name}" if name in own else name] = value
            for name, value in own.items():
                is_taken = (key := prefix + name) in row or key.startswith("eval_")
                row[f"train_{key}" if is_taken else key] = value
        fields: dict[str, Any] = {
            "logged_step": step,
            "samples_per_s": self._samples / self._seconds,
        }
        if dtype := self._runner.compute_dtype:
            fields["compute_dtype"] = str(dtype).removeprefix("torch.")
        self._writer.write(row, fields)

    def results(self, trainer_state: TrainerState, metrics: dict[str, float]) -> None:
        """A row for an evaluation, or for a whole epoch."""
        if self._writer and metrics:
            self._writer.write({"step": trainer_state.step, **metrics}, {})

    def sync(self) -> None:
        if self._writer and not self.error:
            self._writer.metrics.sync()

    def __enter__(self) -> "Reporter":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if self._writer:
            self._writer.close(has_failed=self.has_failed or kind is not None)


def _numbers(outcome: UpdateResult, means: dict[str, float]) -> Row:
    return {
        "loss": means.get("loss"),
        "grad_norm": outcome.grad_norm,
        "lr": outcome.lr,
        "loss_scale": outcome.loss_scale,
        "skipped": outcome.skipped,
    }


class _Writer:
    """Rank 0's side: metrics.jsonl, the logger, and a thread that keeps run.json up to date."""

    def __init__(self, plan: Plan, trainer_state: TrainerState, media: MediaLog) -> None:
        self.error: OSError | None = None
        self._plan = plan
        self._trainer_state = trainer_state
        self._fields: dict[str, Any] = {}
        self.metrics = MetricsFile(plan.run.metrics, trainer_state.step)
        self.metrics.catch_up(trainer_state.unlogged)
        trainer_state.unlogged = []
        self._logger: Logger | None = plan.settings.logger.build(Logger)
        public = redacted(plan).asked
        self._tell_logger(lambda logger: logger.open(plan.run.path, public, trainer_state.step))
        media.continue_from(trainer_state.step)
        media.on_written = lambda *file: self._tell_logger(lambda logger: logger.log_file(*file))
        self._save_record()
        # Replacing run.json can take milliseconds on a shared disk, so the loop does not wait.
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._keep_record, daemon=True)
        self._thread.start()

    def write(self, row: Row, fields: dict[str, Any]) -> None:
        row = finite_or_none(row)
        try:
            if not self.error:
                self.metrics.append(row)
        except OSError as error:
            self.error, error.filename = error, str(self._plan.run.metrics)
        if self.error:
            self._trainer_state.unlogged.append(row)
        print(", ".join(f"{name} {cell(row[name])}" for name in row if name not in _NOT_PRINTED))
        self._trainer_state.metrics = {**self._trainer_state.metrics, **row}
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
            state = (self._trainer_state.step, self._trainer_state.metrics, len(self._plan.notices))
            if state != written:
                written = state
                with suppress(OSError):
                    self._save_record()

    def _save_record(self) -> None:
        trainer_state = self._trainer_state
        self._plan.run.update(
            step=trainer_state.step,
            updates=trainer_state.updates,
            metrics={
                name: value for name, value in trainer_state.metrics.items() if name != "step"
            },
            notices=list(self._plan.notices),
            **self._fields,
        )
