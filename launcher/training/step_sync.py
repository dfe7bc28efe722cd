"""Load each training batch and synchronise the ranks on it, where possible without a collective."""

from collections.abc import Callable

from launcher.data.sources import Cursor, LocalBatch
from launcher.training.batches import BatchIterator
from launcher.training.recovery import Recovery
from launcher.training.runner import ModelRunner
from launcher.training.sync import (
    ControlFlags,
    GlobalBatchInfo,
    StopTraining,
    local_batch_info,
    next_batch,
    sync_batch,
)


class StepSync:
    """Gives the trainer its next batch, with the totals over all ranks.

    If every sample has equal weight, ranks compute those totals locally, and communicate only when
    one must stop or save. They learn that from the previous step's gradient norm, whose all-reduce
    carries one more number. `read_flags` gives this rank's flags. `is_followed_directly` says of a
    step that no evaluation, save or callback comes between it and the next.
    """

    def __init__(
        self,
        runner: ModelRunner,
        batches: BatchIterator,
        recovery: Recovery,
        read_flags: Callable[[], ControlFlags],
        is_followed_directly: Callable[[int], bool],
    ) -> None:
        self._runner, self._batches, self._recovery = runner, batches, recovery
        self._read_flags, self._is_followed_directly = read_flags, is_followed_directly
        # Without the collective, only an emergency checkpoint can save after an error in loading,
        # and that is impossible where the ranks' weights drift apart.
        drifts = runner.strategy.capabilities.lets_ranks_drift
        self._may_skip_sync = runner.world.size > 1 and not drifts
        self._flags: ControlFlags | None = None  # as they were sent with the previous norm
        self._samples: int | None = None  # of the next batch, if no rank had raised a flag by then

    def next_batch(self) -> tuple[LocalBatch, GlobalBatchInfo]:
        """Raises `StopTraining` on all ranks if any has had a signal or an error."""
        step = self._batches.step
        self._recovery.arm_between_steps(step)
        batch, error = next_batch(self._batches)
        try:
            batch_info = self._sync(batch, error)
        except StopTraining:
            self._recovery.disarm()
            raise
        self._recovery.disarm()
        if batch_info.compare:
            self._runner.inspector.compare(batch_info.source_rank)
        if self._may_skip_sync and self._is_followed_directly(step):
            self._send_flags_with_norm(batch.cursor)
        return batch, batch_info

    def _sync(self, batch: LocalBatch, error: Exception | None) -> GlobalBatchInfo:
        flags, samples = self._flags, self._samples
        self._flags = self._samples = None
        if samples is not None:
            if error:  # the other ranks are in the step by now, so `EmergencyCheckpoint` must save
                raise error
            return local_batch_info(self._batches.source.split, samples)
        flags = flags or self._read_flags()
        if (compare := self._runner.inspector.has_unsynced_changes) or error:
            flags = flags._replace(error=error or flags.error, compare=compare)
        return sync_batch(self._runner.world, batch, flags)

    def _send_flags_with_norm(self, next_cursor: Cursor) -> None:
        if (samples := self._batches.source.size_after(next_cursor)) is None:
            return
        inspector = self._runner.inspector

        def needs_sync() -> list[float]:
            self._flags = self._read_flags()
            return [any(self._flags) or inspector.has_unsynced_changes or inspector.has_seen_writes]

        def on_sum(ranks_in_need: list[float]) -> None:
            self._samples = None if ranks_in_need[0] else samples

        self._runner.strategy.coalesced.add(needs_sync, on_sum)
