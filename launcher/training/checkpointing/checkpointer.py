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
from launcher.training.metrics.reporter import Reporter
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
    """Knows when a checkpoint is due, and saves the live state into the run's `Store`.

    All ranks call `save` together. An asynchronous save copies the state to host memory, and a
    thread writes it while training goes on.
    """

    def __init__(
        self,
        plan: Plan,
        store: Store,
        live: LiveState,
        state: TrainerState,
        reporter: Reporter,
        pin_memory: bool,
    ) -> None:
        self._store, self._live, self._state, self._reporter = store, live, state, reporter
        self._settings = plan.checkpoint
        self._run = plan.run
        self._updates_saved = self._updates_at_start = state.updates
        self._saved_at = time.monotonic()
        self._has_had_dry_run = False
        self._ranks_here = plan.devices * (plan.settings.cluster.parallel or 1)
        self._steps_on_host = store.world.device.type == "cpu" or bool(
            plan.settings.strategy.offload
        )
        self._staging = Staging(pin_memory)
        self._peers = StoreWorld(store.world, store.world.broadcast(f"saves/{uuid.uuid4()}"))
        self._background: _Background | None = None
        self._error: Exception | None = None

    @property
    def error(self) -> Exception | None:
        """Why a background save has failed. The run is to try once more, and then fail with it."""
        return self._background.error if self._background else self._error

    def is_overdue(self) -> bool:
        """By this rank's clock. Clocks differ, so the ranks must synchronise before they act."""
        minutes = self._settings.every_minutes
        return minutes is not None and time.monotonic() - self._saved_at > 60 * minutes

    def is_due(self) -> bool:
        state = self._state
        return (
            self._settings.saves_at(state.step)
            or state.save_requested
            or self.has_best_evaluation()
        )

    def has_best_evaluation(self) -> bool:
        """Whether this step's evaluation beats those of the checkpoints, and is to be kept."""
        evaluation, store = self._state.evaluation, self._store
        if not (evaluation and self._settings.keep_best):
            return False
        return store.cost(evaluation) < min(store.costs.values(), default=math.inf)

    def check_saving_works(self) -> None:
        """After the first update, when the optimizer has its state, see that a save would work."""
        if not self._has_had_dry_run and self._state.updates > self._updates_at_start:
            self._has_had_dry_run = True
            self._store.dry_run(self._live.capture(self._state, is_dry_run=True))

    def has_unsaved_steps(self) -> bool:
        """It waits for a background save, which may yet fail."""
        self._wait()
        return self._state.updates > self._updates_saved

    def save(self, *, asynchronous: bool = False) -> None:
        """Save this step. If it has a checkpoint already, add the evaluation's results to that."""
        with self._reporter.off_the_clock():
            self._save(asynchronous, after_failure=False)
        if self._error:
            raise self._error

    def save_on_stop(self, is_failure: bool) -> None:
        """After a failure, all earlier checkpoints stay: the user may need to go back to one."""
        if not is_failure:
            self.save()
        elif self.has_unsaved_steps():
            self._save(asynchronous=False, after_failure=True)

    def save_in_step(self, world: World, buffers: BufferSnapshot) -> None:
        """Save the steps before an unfinished one, given the buffers from before it."""
        self._reporter.sync()
        captured = self._live.capture_in_step(self._state, world, buffers)
        self._write(self._store.over(world), contents_of(captured, world.rank))

    def _save(self, asynchronous: bool, after_failure: bool) -> None:
        self._reporter.sync()  # a checkpoint must never be ahead of the metrics
        self._wait()
        store, state, is_sound = self._store, self._state, not (after_failure or self._error)
        state.save_requested = False
        if state.step in store.costs:
            store.amend_latest(results(state))
        else:
            contents = contents_of(self._live.capture(state), store.world.rank)
            if is_sound and asynchronous and self._has_room_for(contents):
                self._begin(self._staging.copy(contents))
            else:
                self._write(store, contents)
                if isinstance(self._error, Failure):
                    self._error.args = (f"{self._error}\nStep {state.step} has since been saved.",)
        if is_sound and not self._background:
            store.prune()
        self._saved_at = time.monotonic()

    def _write(self, store: Store, contents: Contents) -> None:
        step, updates = self._state.step, self._state.updates
        store.write(step, contents)
        self._updates_saved = updates
        self._record(saved_step=step, step=step, updates=updates)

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

    def _begin(self, contents: Contents) -> None:
        store, step = self._store.over(self._peers), self._state.step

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
        self._store.costs[step] = store.cost(self._state.evaluation)
        self._background = _Background(store, step, self._state.updates, save)
        self._background.start()

    def _wait(self) -> None:
        if background := self._background:
            background.join()
            self._store.costs, self._error = background.store.costs, background.error
            if background.step in background.store.costs:
                self._updates_saved = background.updates
            self._background = None
