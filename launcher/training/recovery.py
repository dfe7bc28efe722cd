"""Undo what an unfinished step has done.

Until the optimizer steps, the weights are those of the last completed step. Forward passes change
only the buffers and the recipe's attributes, so snapshots of those are enough to repeat passes, to
skip an update, to retry a step that ran out of memory, and to save after a failure.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple

from launcher.framework import FrameworkRecipe
from launcher.model.buffers import BufferSnapshot
from launcher.model.running_statistics import chain_running_statistics
from launcher.optim.phase import Phase
from launcher.training.runner import ModelRunner
from launcher.training.sync import GlobalBatchInfo


class RecoveryPoint(NamedTuple):
    """The way back to the last completed step."""

    buffers: BufferSnapshot | None  # None between steps, when the model's own are the right ones
    restore_recipe: Callable[[], None]
    stream: AbstractContextManager[Any]  # in which another thread can read the device
    allows_saving_alone: bool = True  # false if that could leave a callback's hook half done


class Recovery:
    """Holds a `RecoveryPoint` for as long as the weights are those of the last completed step.

    It is then said to be armed. `EmergencyCheckpoint` uses it from another thread.
    """

    def __init__(self, runner: ModelRunner) -> None:
        self.step = 0  # for which it was last armed
        self._runner = runner
        self._point: RecoveryPoint | None = None
        self._unused_buffers: BufferSnapshot | None = None  # the step's, until its first update
        self._lock = threading.Lock()

    @property
    def is_armed(self) -> bool:
        return self._point is not None

    def arm_between_steps(
        self,
        step: int,
        *,
        allows_saving_alone: bool = True,
        restore_recipe: Callable[[], None] = lambda: None,
    ) -> None:
        """Arm it for loading a batch, a rollout or a callback, in which a rank may fail or hang."""
        self.step = step
        stream = self._runner.hardware.side_context()
        self._point = RecoveryPoint(None, restore_recipe, stream, allows_saving_alone)

    def begin_step(self) -> BufferSnapshot:
        """Arm it before a step's first pass. Returns the snapshot of the buffers."""
        runner = self._runner
        buffers = self._unused_buffers = runner.buffers.snapshot()
        restore_recipe = runner.inspector.state.snapshot()
        self.step = runner.step
        self._point = RecoveryPoint(buffers, restore_recipe, runner.hardware.side_context())
        return buffers

    def begin_update(self, phase: Phase, batch: GlobalBatchInfo) -> "UpdateTransaction":
        buffers, self._unused_buffers = self._unused_buffers, None
        if buffers is None:
            buffers = self._runner.buffers.snapshot()
        return UpdateTransaction(self._runner, phase, batch, buffers, self.disarm)

    def disarm(self) -> None:
        """Call this before the weights change. It waits for an emergency checkpoint to finish."""
        with self._lock:
            self._point = None

    @contextmanager
    def claim(self) -> Iterator[RecoveryPoint | None]:
        """Take the recovery point, if there is one, and keep the optimizer from stepping."""
        with self._lock:
            point, self._point = self._point, None
            yield point

    def undo_step(self) -> bool:
        """Undo a step that has raised, so that this process can retry it. False if it cannot.

        An engine would be left in the middle of a pass, and other ranks in a collective. Another
        framework's module has had its hooks for the step already.
        """
        runner, point = self._runner, self._point
        has_engine = runner.world.size > 1 or runner.strategy.needs_process_group
        has_changed = runner.inspector.has_seen_writes or isinstance(runner.recipe, FrameworkRecipe)
        if point is None or point.buffers is None or has_engine or has_changed:
            return False
        runner.strategy.discard_gradients()
        runner.buffers.restore(point.buffers)
        point.restore_recipe()
        self.disarm()
        return True


class UpdateTransaction:
    """One update's changes to the buffers and to the recipe's attributes."""

    def __init__(
        self,
        runner: ModelRunner,
        phase: Phase,
        batch: GlobalBatchInfo,
        buffers: BufferSnapshot,
        on_finish: Callable[[], None],
    ) -> None:
        self._runner, self._batch, self._buffers = runner, batch, buffers
        self._on_finish, inspector = on_finish, runner.inspector
        # A first pass may register a buffer, unless that of an earlier phase has done so.
        self._owns_new_buffers = (
            inspector.runs_full_checks and not runner.buffers.has_unsynced_changes()
        )
        # After a phase's first update, it is known which attributes change.
        is_new = inspector.is_new(phase.name) and batch.is_split(runner.world.data)
        self.restore_recipe = inspector.snapshot_recipe(everything=is_new)

    def roll_back_passes(self) -> None:
        """Undo the passes so far, which are to be run again."""
        runner = self._runner
        if not runner.strategy.capabilities.lets_ranks_drift:  # `settle` would average the ranks
            runner.strategy.settle()
        if self._owns_new_buffers:
            runner.buffers.forget_new()
        runner.buffers.restore(self._buffers)
        self.restore_recipe()
        if isinstance(runner.recipe, FrameworkRecipe):
            runner.recipe.forget_passes()

    def share_buffers(self) -> None:
        """After the passes, give all ranks the same buffers."""
        runner = self._runner
        if runner.chained_batch_norms:
            chain_running_statistics(runner.chained_batch_norms, self._buffers, runner.world.data)
        runner.buffers.share(runner.world.data, self._batch.source_rank)

    def finish(self, skipped: bool) -> None:
        """A skipped update leaves the buffers as they were before it."""
        self._on_finish()
        if skipped:
            self._runner.buffers.restore(self._buffers)
