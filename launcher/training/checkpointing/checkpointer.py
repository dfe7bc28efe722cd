"""When a checkpoint is due, and how it is saved: at once, or while training goes on."""

import math
import threading
import time
import uuid
from collections.abc import Callable
from contextlib import suppress

from launcher.base.errors import Failure
from launcher.base.memory import free_host_memory
from launcher.base.notices import notice
from launcher.checkpoints.snapshot import Contents, contents_of
from launcher.checkpoints.staging import Staging
from launcher.checkpoints.store import Store
from launcher.distributed.store_world import StoreWorld
from launcher.distributed.world import World
from launcher.model.buffers import BufferSnapshot
from launcher.runs.plan import Plan
from launcher.training.checkpointing.live_state import LiveState, results
from launcher.training.state import TrainerState

_SHARE_OF_FREE_MEMORY = 0.5  # that the copy for a background save may take unasked


class _Background(threading.Thread):
    """One save that is under way. Only `join` tells all ranks the same."""

    error: Exception | None = None

    def __init__(self, store: Store, step: int, updates: int, save: Callable[[], None]) -> None:
        super().__init__(name="checkpoint", daemon=True)
        self.store, self.step, self.updates, self._save = store, step, updates, save

    def run(self) -> None:
        try:
            self._save()
        except Exception as error:
            self.error = error


class Checkpointer:
    """Knows when a checkpoint is due, and saves the live state into the run's store."""

    def __init__(
        self, plan: Plan, store: Store, state: LiveState, start: TrainerState, pin: bool
    ) -> None:
        self._store = store
        self._state = state
        self._settings = plan.checkpoint
        self._run = plan.run
        self._updates_saved = start.updates
        self._saved_at = time.monotonic()
        self._is_proved = False
        self._ranks_here = plan.devices * (plan.settings.cluster.parallel or 1)
        self._steps_on_host = store.world.device.type == "cpu" or bool(
            plan.settings.strategy.offload
        )
        self._staging = Staging(pin)
        self._channel = StoreWorld(store.world, store.world.broadcast(f"saves/{uuid.uuid4()}"))
        self._background: _Background | None = None
        self._error: Exception | None = None

    @property
    def error(self) -> Exception | None:
        """Why a background save has failed. The run is to try once more, and then fail with it."""
        return self._background.error if self._background else self._error

    def is_overdue(self) -> bool:
        """By this rank's clock. Clocks differ, so the ranks must agree before they act on it."""
        minutes = self._settings.every_minutes
        return minutes is not None and time.monotonic() - self._saved_at > 60 * minutes

    def is_due(self, trainer_state: TrainerState) -> bool:
        return self._settings.saves_at(trainer_state.step) or self.is_best(trainer_state)

    def is_best(self, trainer_state: TrainerState) -> bool:
        """Whether this step's evaluation beats those of the checkpoints, and is to be kept."""
        if not (trainer_state.evaluation and self._settings.keep_best):
            return False
        return self._store.cost(trainer_state.evaluation) < min(
            self._store.costs.values(), default=math.inf
        )

    def prove_once(self, trainer_state: TrainerState) -> None:
        """After the first update, when the optimizer has its state: see that a save would work."""
        if not self._is_proved:
            self._is_proved = True
            self._store.rehearse(self._state.capture(trainer_state, is_rehearsal=True))

    def has_unsaved_steps(self, trainer_state: TrainerState) -> bool:
        """It waits for a background save, which may yet fail."""
        self._wait()
        return trainer_state.updates > self._updates_saved

    def save(self, trainer_state: TrainerState, *, after_failure: bool, asynchronous: bool) -> None:
        """All ranks call it. Unless training `asynchronous`, it returns once the checkpoint is whole.

        After a failure the earlier checkpoints all stay, as the user may need to go back to one.
        """
        self._wait()
        store, is_sound = self._store, not (after_failure or self._error)
        if trainer_state.step in store.costs:
            store.amend_latest(results(trainer_state))
        else:
            contents = contents_of(self._state.capture(trainer_state), store.world.rank)
            if is_sound and asynchronous and self._has_room_for(contents):
                self._begin(trainer_state, self._staging.copy(contents))
            else:
                self._write(store, trainer_state, contents)
                if isinstance(self._error, Failure):
                    self._error.args = (
                        f"{self._error}\nStep {trainer_state.step} has since been saved.",
                    )
        if is_sound and not self._background:
            store.prune()
        self._saved_at = time.monotonic()
        if self._error and not after_failure:
            raise self._error

    def save_aside(
        self, trainer_state: TrainerState, world: World, buffers: BufferSnapshot
    ) -> None:
        """Save the steps before an unfinished one, given the buffers from before it."""
        state = self._state.capture_aside(trainer_state, world, buffers)
        self._write(self._store.over(world), trainer_state, contents_of(state, world.rank))

    def _write(self, store: Store, trainer_state: TrainerState, contents: Contents) -> None:
        store.write(step := trainer_state.step, contents)
        self._updates_saved = trainer_state.updates
        self._record(saved_step=step, step=step, updates=trainer_state.updates)

    def _record(self, **fields: int) -> None:
        if self._store.world.rank == 0:
            with suppress(OSError):  # the checkpoint is what counts
                self._run.update(**fields)

    def _has_room_for(self, contents: Contents) -> bool:
        """Whether all ranks are to copy their contents, and have the memory for it."""
        if (asked := self._settings.background) is False:
            return False
        free = free_host_memory(self._ranks_here, at_peak=self._steps_on_host)
        most = math.inf if asked else _SHARE_OF_FREE_MEMORY * free
        if self._store.world.all(self._staging.reserve(contents, most)):
            return True
        self._staging.release()
        notice("the host has no room for a copy of a checkpoint, so training waits for each save.")
        return False

    def _begin(self, trainer_state: TrainerState, contents: Contents) -> None:
        store, step = self._store.over(self._channel), trainer_state.step

        def save() -> None:
            store.write(step, contents)
            failure = None
            try:
                self._record(saved_step=step)
                store.prune()
            except Exception as error:  # on rank 0 alone, and all must come to the same end
                failure = Failure(f"step {step} is saved, but the older ones remain: {error}.")
            if failure := store.world.broadcast(failure):
                raise failure

        # The next evaluation is compared with this one, whether or not it is on disk by then.
        self._store.costs[step] = store.cost(trainer_state.evaluation)
        self._background = _Background(store, step, trainer_state.updates, save)
        self._background.start()

    def _wait(self) -> None:
        if background := self._background:
            background.join()
            self._store.costs, self._error = background.store.costs, background.error
            if background.step in background.store.costs:
                self._updates_saved = background.updates
            self._background = None
