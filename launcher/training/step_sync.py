"""Agree on each training step, where possible without a message of its own."""

from collections.abc import Callable
from typing import NamedTuple

from launcher.data.sources import Cursor, LocalBatch, Source
from launcher.training.runner import ModelRunner
from launcher.training.sync import GlobalBatchInfo, local_batch_info, sync_batch


class ControlFlags(NamedTuple):
    """What a rank may want of all ranks before the next step."""

    stop: bool
    error: Exception | None
    save: bool


class StepSync:
    """Where a batch's weights follow from its size, only a wish calls for a message.

    So the ranks learn during the step before, along with the gradient's norm, whether any has one.
    `is_plain` says of a step that nothing happens between it and the next, on all ranks alike.
    """

    def __init__(
        self,
        runner: ModelRunner,
        source: Source,
        wishes: Callable[[], ControlFlags],
        is_plain: Callable[[int], bool],
    ) -> None:
        self._runner, self._source = runner, source
        self._wishes, self._is_plain = wishes, is_plain
        # Without a message, it takes a rescue to save after an error in loading.
        drifts = runner.strategy.capabilities.lets_ranks_drift
        self._may_ask_early = runner.world.size > 1 and not drifts
        self._early: ControlFlags | None = None  # as this rank had them in the step before
        self._samples: int | None = None  # of the next batch, if no rank had any wish then

    def __call__(self, batch: LocalBatch, error: Exception | None) -> GlobalBatchInfo:
        """`error` is that of loading the batch. A wish to stop, or an error, raises `Halt`."""
        runner = self._runner
        early, samples = self._early, self._samples
        self._early = self._samples = None
        if samples is not None:
            if error:  # the other ranks are in the step by now, so it takes a rescue to save
                raise error
            return local_batch_info(self._source.split, samples)
        stop, own_error, save = early or self._wishes()
        compare = runner.inspector.has_unsynced_changes
        return sync_batch(
            runner.world, batch, stop=stop, error=error or own_error, save=save, compare=compare
        )

    def ask_early(self, step: int, after: Cursor) -> None:
        """Call this just before a step. `after` is where the batch of the next one begins."""
        if not (self._may_ask_early and self._is_plain(step)):
            return
        if (samples := self._source.size_after(after)) is None:
            return
        inspector = self._runner.inspector

        def has_wish() -> list[float]:
            self._early = self._wishes()
            return [any(self._early) or inspector.has_unsynced_changes or inspector.has_seen_writes]

        def on_sums(wishing: list[float]) -> None:
            self._samples = None if wishing[0] else samples

        self._runner.strategy.coalesced.add(has_wish, on_sums)
