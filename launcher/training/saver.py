import math
import time

from launcher.checkpoints.store import Store
from launcher.runs.settings import CheckpointSettings
from launcher.training.progress import Progress
from launcher.training.state import LiveState, results


class Saver:
    """Knows when a checkpoint is due, and saves the live state into the run's store."""

    def __init__(self, store: Store, state: LiveState, settings: CheckpointSettings) -> None:
        self._store = store
        self._state = state
        self._settings = settings
        self._saved_at = time.monotonic()
        self._is_proved = False

    def is_overdue(self) -> bool:
        """By this rank's clock. Clocks differ, so the ranks must agree before they act on it."""
        minutes = self._settings.every_minutes
        return minutes is not None and time.monotonic() - self._saved_at > 60 * minutes

    def is_due(self, progress: Progress) -> bool:
        every = self._settings.every
        if every and progress.step % every == 0:
            return True
        if progress.eval_loss is None or not self._settings.keep_best:
            return False
        return progress.eval_loss < min(self._store.losses.values(), default=math.inf)

    def prove_once(self, progress: Progress) -> None:
        """After the first update, when the optimizer has its state: see that a save would work."""
        if not self._is_proved:
            self._is_proved = True
            self._store.rehearse(self._state.capture(progress, is_rehearsal=True))

    def save(self, progress: Progress) -> None:
        """All ranks call it, and it returns once the checkpoint is whole."""
        if progress.step in self._store.losses:
            self._store.amend_latest(progress.eval_loss, results(progress))
        else:
            self._store.save(progress.step, progress.eval_loss, self._state.capture(progress))
        self._saved_at = time.monotonic()
