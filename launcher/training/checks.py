"""The checks around a training step. None of them changes its result."""

from collections import Counter
from collections.abc import Sequence

from launcher.base.errors import Failure, some
from launcher.framework import FrameworkRecipe
from launcher.model.buffers import BufferSnapshot
from launcher.optim.phase import Phase
from launcher.running import context
from launcher.training.results import StepResult
from launcher.training.runner import ModelRunner
from launcher.training.stagnation import WATCHED_UPDATES, StagnationCheck
from launcher.training.state import TrainerState
from launcher.training.sync import GlobalBatchInfo, StopTraining


class StepChecks:
    """Tells the `Inspector` where a step has got to, and notices a run that does not learn."""

    def __init__(self, runner: ModelRunner, phases: Sequence[Phase]) -> None:
        self._runner, self._inspector, self._phases = runner, runner.inspector, phases
        self._stagnation = {phase.name: StagnationCheck(runner, phase) for phase in phases}
        self._updates: Counter[str] = Counter()  # by phase, in this process
        self._skipped_in_a_row: Counter[str] = Counter()

    def before_step(self, due: Sequence[Phase]) -> None:
        self._inspector.before_step(self._runner.step, (phase.name for phase in due))
        self._runner.frozen.writes.by_values = self._inspector.runs_full_checks

    def before_optimizer(self, phase: Phase, scaled_norm: float) -> None:
        if self._inspector.runs_full_checks:
            self._stagnation[phase.name].before_optimizer(scaled_norm)

    def after_updates(
        self, result: StepResult, batch: GlobalBatchInfo, buffers_before: BufferSnapshot
    ) -> None:
        runner, inspector, updated = self._runner, self._inspector, result.updated
        for name in updated:
            self._updates[name] += 1
        is_last = runner.step == context.total_steps
        for name in result.updates:
            if is_last or (inspector.runs_full_checks and self._updates[name] >= WATCHED_UPDATES):
                self._stagnation[name].conclude()
        is_split = batch.is_split(runner.world.data)
        inspector.after_updates(updated, buffers_before, batch.source_rank, is_split)

    def after_step(self) -> None:
        self._runner.frozen.writes.check()
        self._inspector.after_step(bool(self._runner.hooks))

    def check_progress(
        self, state: TrainerState, result: StepResult, batch: GlobalBatchInfo
    ) -> None:
        """Called once a step is logged. Raises `StopTraining` for a run that cannot go on."""
        if self._inspector.runs_full_checks:
            self._check_workers_see_data()
        # Also fail if the run ends without one successful update.
        has_never_updated = state.step == state.last_step and not state.updates
        for phase in self._phases:
            if (update := result.updates.get(phase.name)) is None:
                continue
            # Skips that lower the loss scale are how fp16 finds it, so they do not count.
            counts = phase.loss_scale == update.loss_scale
            skips = self._skipped_in_a_row[phase.name] + counts if update.skipped else 0
            self._skipped_in_a_row[phase.name] = skips
            if has_never_updated or skips >= self._runner.settings.train.max_skipped:
                raise _all_skipped(phase, state.step if has_never_updated else skips, batch)

    def _check_workers_see_data(self) -> None:
        """Loader workers have copies of the data set, which a change in this process misses."""
        runner = self._runner
        # A LightningModule's changes do not reach the workers under its own Trainer either.
        if not runner.settings.train.workers or isinstance(runner.recipe, FrameworkRecipe):
            return
        if changed := self._inspector.state.changes_to_data():
            failure = Failure(
                f"the recipe changes {some(changed)}, and the train.workers have copies from "
                "before.\nHave the data set compute it from launcher.context.step, or use "
                "train.workers=0."
            )
            raise StopTraining(failure, is_failure=True)


def _all_skipped(phase: Phase, count: int, batch: GlobalBatchInfo) -> StopTraining:
    what = f"updates of {phase.name}()" if phase.name else "steps"
    cause = "the gradient was not finite" if batch.weight else "the batch had weight 0"
    failure = Failure(
        f"the last {count} {what} were all skipped: {cause}.\nCheck the data and the loss; try a "
        "lower optimizer.lr or precision.initial_scale, or precision=32."
    )
    return StopTraining(failure, is_failure=True)
