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
from launcher.distributed.state import TrainState
from launcher.distributed.status import Activity
from launcher.distributed.store_world import StoreWorld
from launcher.distributed.world import World
from launcher.model.buffers import BufferSnapshot
from launcher.records.plan import Plan
from launcher.running import bindings
from launcher.training.checkpointing.interval import SaveInterval
from launcher.training.checkpointing.live_state import LiveState, results
from launcher.training.clock import StepClock
from launcher.training.metrics.reporter import Reporter
from launcher.training.state import TrainerState

_SHARE_OF_FREE_MEMORY = 0.5  # that the copy for a background save may take unasked


class _Background(threading.Thread):
    """One save that is under way. Only `join` tells all ranks the same."""

    error: Exception | None = None

    def __init__(
        self, store: Store, state: TrainerState, is_interim: bool, save: Callable[[], None]
    ) -> None:
        super().__init__(name="checkpoint", daemon=True)
        self.store, self.step, self.updates = store, state.step, state.updates
        self.is_interim, self._save = is_interim, save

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
        clock: StepClock,
        interval: SaveInterval,
        pin_memory: bool,
    ) -> None:
        self._store, self._live, self._state, self._reporter = store, live, state, reporter
        self._clock, self._interval = clock, interval
        self._settings = plan.checkpoint
        self._run = plan.run
        self._updates_saved = self._updates_at_start = state.updates
        self._has_had_dry_run = False
        self._ranks_here = plan.devices * (plan.settings.cluster.parallel or 1)
        self._steps_on_host = store.world.device.type == "cpu" or bool(
            plan.settings.strategy.offload
        )
        self._staging = Staging(pin_memory)
        name = store.world.broadcast(f"saves/{uuid.uuid4()}")
        self._peers = StoreWorld(store.world, name, lambda: clock.status.has_lost_peer)
        self._background: _Background | None = None
        self._error: Exception | None = None
        self._needed_step: int | None = None  # of the latest save, if the run's results need it

    @property
    def error(self) -> Exception | None:
        """Why a background save has failed. The run is to try once more, and then fail with it."""
        if background := self._background:
            return None if background.is_interim else background.error
        return self._error

    def is_overdue(self) -> bool:
        """By rank 0's clock, so the ranks must synchronise before they act."""
        if self._store.world.rank or not self._interval.is_due():
            return False
        is_writing = self._background and self._background.is_alive()
        return not is_writing or self._interval.is_regular_due()  # no interim one is waited for

    def is_due(self) -> bool:
        state = self._state
        return (
            self._settings.saves_at(state.step)
            or state.save_requested
            or self.has_best_evaluation()
        )

    def is_due_after_epoch(self) -> bool:
        """Call it at an epoch's end, after its evaluation."""
        self._state.is_milestone |= self._settings.keep_every == "epoch"
        return self._state.is_milestone or (bool(self._state.evaluation) and self.is_due())

    def has_best_evaluation(self) -> bool:
        """Whether this step's evaluation is among the best, whose checkpoints are kept."""
        evaluation, store, count = self._state.evaluation, self._store, self._settings.keep_best
        if not (evaluation and count):
            return False
        to_beat = sorted([*store.costs.values(), *[math.inf] * count])[count - 1]
        return store.cost(evaluation) < to_beat

    def check_saving_works(self) -> None:
        """After the first update, when the optimizer has its state, see that a save would work."""
        if not self._has_had_dry_run and self._state.updates > self._updates_at_start:
            self._has_had_dry_run = True
            captured = self._live.capture(self._state, is_dry_run=True)
            self._interval.assume_size(self._store.dry_run(captured))

    def has_unsaved_steps(self) -> bool:
        """It waits for a background save, which may yet fail."""
        self._wait()
        return self._state.updates > self._updates_saved

    def save(self, *, asynchronous: bool = False, by_clock: bool = False) -> None:
        """Save this step. If it has a checkpoint already, add the evaluation's results to that."""
        with self._clock.during(Activity.SAVING), self._reporter.off_the_clock():
            self._wait()
            interval = self._interval
            if not self._error:  # or the previous save has failed, and its step is still needed
                is_needed = not (by_clock or self._is_transient())
                self._needed_step = self._state.step if is_needed else None
            is_interim = by_clock and self._store.world.broadcast(not interval.is_regular_due())
            if not is_interim or interval.has_interim:  # which a failed one has just turned off
                self._save(asynchronous, after_failure=False, is_interim=is_interim)
            interval.note_save(is_interim)
        if self._error:
            raise self._error

    def _is_transient(self) -> bool:
        """Whether this step's checkpoint will have been pruned by the end of the run."""
        settings, state = self._settings, self._state
        later = (state.last_step - state.step) // settings.every if settings.every else 0
        is_kept = state.is_milestone or settings.is_milestone(state.step)
        return later >= settings.keep and not (is_kept or self.has_best_evaluation())

    def save_on_stop(self, is_failure: bool) -> None:
        """After a failure, all earlier checkpoints stay: the user may need to go back to one."""
        if not is_failure:
            self.save()
        elif self.has_unsaved_steps():
            self._save(asynchronous=False, after_failure=True, is_interim=False)

    def save_in_step(self, world: World, buffers: BufferSnapshot, is_fault: bool) -> None:
        """Save the steps before an unfinished one, given the buffers from before it."""
        self._reporter.log_alone({})
        self._save_after_error(self._store.over(world), buffers, is_fault)

    def save_alone(self, buffers: BufferSnapshot) -> None:
        """The same without the other ranks, unless one of them is doing so."""
        requests, needed = bindings.requests, self._needed_step
        if needed is not None and needed < self._state.step and not self._store.has(needed):
            return  # its save has ended with the lost rank, so the run must go back to it
        if requests.stop_reason or not self._reporter.log_alone(requests.values):
            return
        self._state.save_requested |= requests.save
        if store := self._store.claim(self._state.step):
            self._state.unlogged = list(self._reporter.recent_rows)
            self._save_after_error(store, buffers, is_fault=True)

    def _save_after_error(self, store: Store, buffers: BufferSnapshot, is_fault: bool) -> None:
        self._reporter.sync()
        captured = self._live.capture_in_step(self._state, store.world, buffers)
        is_wanted = self.is_due() or self._needed_step == self._state.step
        self._write(store, _contents(captured, store, is_fault and not is_wanted))

    def _save(self, asynchronous: bool, after_failure: bool, is_interim: bool) -> None:
        began = time.perf_counter()
        self._reporter.sync()  # a checkpoint must never be ahead of the metrics
        store, state, is_sound = self._store, self._state, not (after_failure or self._error)
        state.save_requested = False
        if state.step not in store.costs:
            contents = _contents(self._live.capture(state), store, is_interim)
            if is_sound and asynchronous and self._has_room_for(contents):
                contents = self._staging.copy(contents)
                self._begin(contents, is_interim, pause=time.perf_counter() - began)
                return
            try:
                self._write(store, contents)
            except Failure as failure:  # which all ranks raise
                if not is_interim:
                    raise
                self._give_up_interim(failure)
                return
            self._interval.note_cost(time.perf_counter() - began)
            if isinstance(self._error, Failure):
                self._error.args = (f"{self._error}\nStep {state.step} has since been saved.",)
        elif not is_interim:
            store.amend_latest(results(state))
        if is_sound:
            store.prune()
            store.world.all(True)  # or the time that rank 0 takes would look like a slow step

    def _give_up_interim(self, failure: Exception) -> None:
        """Nobody has asked for these checkpoints, so a disk without room for them ends no run."""
        self._interval.has_interim = False
        cause = str(failure).partition("\n")[0]
        notice(f"warning: {cause} From now on the run saves only each half hour.")

    def _write(self, store: Store, contents: Contents) -> None:
        step, updates = self._state.step, self._state.updates
        store.write(step, contents)
        self._updates_saved = updates
        self._record(store, saved_step=step, step=step, updates=updates)

    def _record(self, store: Store, **fields: int) -> None:
        if store.world.rank == 0:
            with suppress(OSError):  # the checkpoint is what counts
                self._run.update(save_seconds=self._interval.cost, **fields)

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

    def _begin(self, contents: Contents, is_interim: bool, pause: float) -> None:
        store, step = self._store.over(self._peers), self._state.step

        def save() -> None:
            store.write(step, contents)
            # The thread's own time counts too, since it may take a core or the GIL from the loop.
            self._interval.note_cost(pause + time.thread_time())
            failure = None
            try:
                self._record(store, saved_step=step)
                store.prune()
            except Exception as error:  # on rank 0 alone, and all must come to the same end
                failure = Failure(f"step {step} is saved, but the older ones remain: {error}.")
            if failure := store.world.broadcast(failure):
                raise failure

        # The next evaluation is compared with this one, whether or not it is on disk by then.
        self._store.costs[step] = store.cost(self._state.evaluation)
        self._background = _Background(store, self._state, is_interim, save)
        self._background.start()

    def _wait(self) -> None:
        if background := self._background:
            background.join()
            self._store.take_over(background.store)
            if background.is_interim and isinstance(background.error, Failure):
                self._give_up_interim(background.error)
            else:
                self._error = background.error
            if background.step in background.store.costs:
                self._updates_saved = background.updates
            self._background = None


def _contents(state: TrainState, store: Store, is_interim: bool) -> Contents:
    contents = contents_of(state, store.world.rank)
    return contents._replace(values={**state.values, "interim": True}) if is_interim else contents
