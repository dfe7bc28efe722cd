"""One step: an update for each phase that is due, then all that follows the updates."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from launcher.base.errors import Failure
from launcher.data.sources import MicroBatch
from launcher.optim.ema import MovingAverage
from launcher.optim.lr_scheduler import LRScheduler
from launcher.running import context
from launcher.training.checkpointing.emergency import EmergencyCheckpoint
from launcher.training.full_weights import AfterStepHooks
from launcher.training.runner import ModelRunner
from launcher.training.sync import GlobalBatchInfo, StopTraining
from launcher.training.update import Update, UpdateResult


class StepResult(NamedTuple):
    """What one step came to."""

    phases: dict[str, UpdateResult]  # of those that were due, by name
    skipped: bool  # whether all of those were


@dataclass
class TrainStep:
    """Takes the model from one step to the next, given this rank's part of the batch."""

    runner: ModelRunner
    updates: Sequence[Update]
    rates: Sequence[LRScheduler]
    average: MovingAverage | None
    emergency: EmergencyCheckpoint

    def __post_init__(self) -> None:
        self._after_step = AfterStepHooks(self.runner)
        self._stuck = {update.phase.name: 0 for update in self.updates}

    def __call__(self, mine: list[MicroBatch], batch_info: GlobalBatchInfo) -> StepResult:
        runner, step = self.runner, self.runner.recipe.step
        outcomes: dict[str, UpdateResult] = {}
        due = [update for update in self.updates if step % update.phase.every == 0]
        runner.inspector.before_step(step, (update.phase.name for update in due))
        self.emergency.arm(step, before := runner.buffers.snapshot())
        for update in due:
            buffers = runner.buffers.snapshot() if outcomes else before
            outcomes[update.phase.name] = update(mine, batch_info, buffers)
        self.emergency.disarm()
        context.is_filler = False
        skipped = bool(outcomes) and all(outcome.skipped for outcome in outcomes.values())
        updated = [name for name, outcome in outcomes.items() if not outcome.skipped]
        is_split = batch_info.is_split(runner.world.data)
        runner.inspector.after_updates(updated, before, batch_info.source_rank, is_split)
        if not skipped:
            self._after_step()
            if self.average:
                self.average.move()
            for rates in self.rates:
                rates.advance()
        runner.inspector.after_step(bool(runner.hooks))
        return StepResult(outcomes, skipped)

    def undo(self) -> bool:
        """Take back a step that has raised, so that it can be run again. False if it cannot be.

        An engine is left in the middle of a pass, and other ranks in a collective.
        """
        runner, buffers = self.runner, self.emergency.buffers
        has_engine = runner.world.size > 1 or runner.strategy.needs_process_group
        if buffers is None or has_engine or runner.inspector.has_seen_writes:
            return False
        runner.strategy.discard_gradients()
        runner.buffers.restore(buffers)
        self.emergency.restore_recipe()
        self.emergency.disarm()
        return True

    def check_learning(
        self, outcomes: StepResult, batch_info: GlobalBatchInfo, in_vain: int
    ) -> None:
        """Halt a run that skips for ever. `in_vain` is its length, if it ends with no update."""
        for phase in (update.phase for update in self.updates):
            if (outcome := outcomes.phases.get(phase.name)) is None:
                continue
            # Skips that lower the loss scale are how fp16 finds it, so they do not count.
            is_stuck = phase.loss_scale == outcome.loss_scale
            stuck = self._stuck[phase.name] + is_stuck if outcome.skipped else 0
            self._stuck[phase.name] = stuck
            if in_vain or stuck >= self.runner.settings.train.max_skipped:
                what = f"updates of {phase.name}()" if phase.name else "steps"
                cause = (
                    "the gradient was not finite" if batch_info.weight else "the batch had weight 0"
                )
                failure = Failure(
                    f"the last {in_vain or stuck} {what} were all skipped: {cause}.\nCheck the "
                    "data and the loss; try a lower optimizer.lr or precision.initial_scale, or "
                    "precision=32."
                )
                raise StopTraining(failure, is_failure=True)
