"""`train.profile`: a Chrome trace of some steps from each rank, and a summary from the first."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch

from launcher.base.files import write_text
from launcher.base.notices import notice
from launcher.distributed.world import World
from launcher.records.plan import Plan
from launcher.training.metrics.reporter import Reporter
from launcher.training.state import TrainerState

_ROWS = 30


class Profiler:
    """Records the steps that `train.profile` names, with their loading, evaluations and saves."""

    def __init__(self, plan: Plan, world: World, state: TrainerState, reporter: Reporter) -> None:
        self._steps, self._folder = plan.train.profiled_steps, plan.run.path / "profile"
        self._world, self._state, self._reporter = world, state, reporter
        self._recording: torch.profiler.profile | None = None
        self._first = 0
        if self._steps and self._steps[0] > state.last_step:
            notice(f"train.profile begins after the run's last step, {state.last_step}.")

    def around_step(self) -> AbstractContextManager[Any]:
        step = self._state.step + 1
        return self._recorded(step) if step in self._steps else nullcontext()

    @contextmanager
    def _recorded(self, step: int) -> Iterator[None]:
        if self._recording is None:
            with self._reporter.off_the_clock():
                self._recording, self._first = torch.profiler.profile(record_shapes=True), step
                self._recording.start()
        with torch.profiler.record_function(f"step {step}"):
            yield
        if self._state.step == self._steps[-1]:
            self.close()

    def close(self) -> None:
        """Write what has been recorded, also of a run that ends before the last of its steps."""
        recording, self._recording = self._recording, None
        if recording is None:
            return
        with self._reporter.off_the_clock():
            recording.stop()
            try:
                self._write(recording)
            except OSError as error:
                notice(f"the profile could not be written: {error.strerror}. Training goes on.")

    def _write(self, recording: torch.profiler.profile) -> None:
        self._folder.mkdir(exist_ok=True)
        recording.export_chrome_trace(str(self._folder / f"rank-{self._world.rank}.json"))
        if self._world.rank == 0:
            # A Gaudi's kernels are in the trace, but not in these averages.
            rows = recording.key_averages()
            where = "device" if any(row.self_device_time_total for row in rows) else "cpu"
            table = rows.table(f"self_{where}_time_total", _ROWS)
            title = f"Steps {self._first} to {self._state.step} on rank 0"
            write_text(self._folder / "summary.txt", f"{title}\n\n{table}")
