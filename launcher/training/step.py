"""One step: an update for each phase that is due, then all that follows the updates."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from launcher.base.errors import Failure
from launcher.data.sources import MicroBatch
from launcher.optim.ema import MovingAverage
from launcher.optim.lr_scheduler import Rates
from launcher.running import context
from launcher.training.checkpointing.emergency import Rescue
from launcher.training.full_weights import AfterStep
from launcher.training.runner import Learner
from launcher.training.sync import Agreement, Halt
from launcher.training.update import Outcome, Update


class Outcomes(NamedTuple):
    """What one step came to."""

    phases: dict[str, Outcome]  # of those that were due, by name
    skipped: bool  # whether all of those were


@dataclass
class Step:
    """Takes the model from one step to the next, given this rank's part of the batch."""

    learner: Learner
    updates: Sequence[Update]
    rates: Sequence[Rates]
    average: MovingAverage | None
    rescue: Rescue

    def __post_init__(self) -> None:
        self._after_step = AfterStep(self.learner)
        self._stuck = {update.phase.name: 0 for update in self.updates}

    def __call__(self, mine: list[MicroBatch], agreed: Agreement) -> Outcomes:
        learner, step = self.learner, self.learner.recipe.step
        outcomes: dict[str, Outcome] = {}
        due = [update for update in self.updates if step % update.phase.every == 0]
        learner.inspector.before_step(step, (update.phase.name for update in due))
        self.rescue.arm(step, before := learner.buffers.snapshot())
        for update in due:
            buffers = learner.buffers.snapshot() if outcomes else before
            outcomes[update.phase.name] = update(mine, agreed, buffers)
        self.rescue.disarm()
        context.is_filler = False
        skipped = bool(outcomes) and all(outcome.skipped for outcome in outcomes.values())
        updated = [name for name, outcome in outcomes.items() if not outcome.skipped]
        is_split = agreed.is_split(learner.world.data)
        learner.inspector.after_updates(updated, before, agreed.busiest, is_split)
        if not skipped:
            self._after_step()
            if self.average:
                self.average.move()
            for rates in self.rates:
                rates.advance()
        learner.inspector.after_step(bool(learner.hooks))
        return Outcomes(outcomes, skipped)

    def undo(self) -> bool:
        """Take back a step that has raised, so that it can be run again. False if it cannot be.

        An engine is left in the middle of a pass, and other ranks in a collective.
        """
        learner, buffers = self.learner, self.rescue.buffers
        has_engine = learner.world.size > 1 or learner.strategy.needs_process_group
        if buffers is None or has_engine or learner.inspector.has_seen_writes:
            return False
        learner.strategy.discard_gradients()
        learner.buffers.restore(buffers)
        self.rescue.restore_recipe()
        self.rescue.disarm()
        return True

    def check_learning(self, outcomes: Outcomes, agreed: Agreement, in_vain: int) -> None:
        """Halt a run that skips for ever. `in_vain` is its length, if it ends with no update."""
        for phase in (update.phase for update in self.updates):
            if (outcome := outcomes.phases.get(phase.name)) is None:
                continue
            # Skips that lower the loss scale are how fp16 finds it, so they do not count.
            is_stuck = phase.loss_scale == outcome.loss_scale
            stuck = self._stuck[phase.name] + is_stuck if outcome.skipped else 0
            self._stuck[phase.name] = stuck
            if in_vain or stuck >= self.learner.settings.train.max_skipped:
                what = f"updates of {phase.name}()" if phase.name else "steps"
                cause = "the gradient was not finite" if agreed.weight else "the batch had weight 0"
                failure = Failure(
                    f"the last {in_vain or stuck} {what} were all skipped: {cause}.\nCheck the "
                    "data and the loss; try a lower optimizer.lr or precision.initial_scale, or "
                    "precision=32."
                )
                raise Halt(failure, is_failure=True)
