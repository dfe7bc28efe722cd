import math
import time
from contextlib import suppress

from launcher.checkpoints.store import Store
from launcher.distributed.state import TrainState
from launcher.distributed.world import World
from launcher.model.buffers import Snapshot
from launcher.runs.plan import Plan
from launcher.training.progress import Progress
from launcher.training.state import LiveState, results


class Saver:
    """Knows when a checkpoint is due, and saves the live state into the run's store."""

    def __init__(self, plan: Plan, store: Store, state: LiveState, start: Progress) -> None:
        self._store = store
        self._state = state
        self._settings = plan.checkpoint
        self._run = plan.run
        self._updates_saved = start.updates
        self._saved_at = time.monotonic()
        self._is_proved = False

    def is_overdue(self) -> bool:
        """By this rank's clock. Clocks differ, so the ranks must agree before they act on it."""
        minutes = self._settings.every_minutes
        return minutes is not None and time.monotonic() - self._saved_at > 60 * minutes

    def is_due(self, progress: Progress) -> bool:
        every = self._settings.every
        return bool(every and progress.step % every == 0) or self.is_best(progress)

    def is_best(self, progress: Progress) -> bool:
        """Whether this step's evaluation beats those of the checkpoints, and is to be kept."""
        if not (progress.evaluation and self._settings.keep_best):
            return False
        return self._store.cost(progress.evaluation) < min(
            self._store.costs.values(), default=math.inf
        )

    def prove_once(self, progress: Progress) -> None:
        """After the first update, when the optimizer has its state: see that a save would work."""
        if not self._is_proved:
            self._is_proved = True
            self._store.rehearse(self._state.capture(progress, is_rehearsal=True))

    def has_unsaved_steps(self, progress: Progress) -> bool:
        return progress.updates > self._updates_saved

    def save(self, progress: Progress, after_failure: bool = False) -> None:
        """All ranks call it, and it returns once the checkpoint is whole.

        After a failure the earlier checkpoints all stay, as the user may need to go back to one.
        """
        if progress.step in self._store.costs:
            self._store.amend_latest(results(progress))
        else:
            self._write(self._store, progress, self._state.capture(progress))
        if not after_failure:
            self._store.prune()
        self._saved_at = time.monotonic()

    def save_aside(self, progress: Progress, world: World, buffers: Snapshot) -> None:
        """Save the steps before an unfinished one, given the buffers from before it."""
        state = self._state.capture_aside(progress, world, buffers)
        self._write(self._store.over(world), progress, state)

    def _write(self, store: Store, progress: Progress, state: TrainState) -> None:
        store.save(step := progress.step, state)
        self._updates_saved = progress.updates
        if store.world.rank == 0:
            with suppress(OSError):  # the checkpoint is what counts
                self._run.update(saved_step=step, step=step, updates=progress.updates)
