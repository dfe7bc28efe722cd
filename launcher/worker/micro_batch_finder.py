"""`train.micro_batch_size=auto` on one rank. The search is made of the run's real steps."""

import gc
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace

from launcher.base.memory import is_out_of_memory
from launcher.base.notices import notice
from launcher.data.sources import Source
from launcher.distributed.world import World
from launcher.records.micro_batch_search import (
    MicroBatchSearch,
    Restart,
    forget_search,
    load_search,
    save_search,
)
from launcher.records.plan import Plan
from launcher.training.batches import BatchIterator
from launcher.training.state import TrainerState


class MicroBatchFinder:
    """Searches for the largest micro-batch that fits, and sets it in all `sources`.

    The ranks need no collective for this. A step that ends has fitted on all of them, and where one
    does not, all restart with the size that the rank which ran out of memory has written down.
    """

    def __init__(
        self, plan: Plan, world: World, sources: Sequence[Source], start: TrainerState
    ) -> None:
        self._plan, self._world, self._sources = plan, world, sources
        share = -(-sources[0].split.batch_size // world.data.size)
        self._state = start
        self._use(search := world.broadcast(load_search(plan, share)))
        if search.too_large:
            notice(
                f"memory has run out before, so the run goes on from step {start.step} with "
                f"micro-batches of {search.size}."
            )

    @contextmanager
    def around_step(self, batches: BatchIterator, undo_step: Callable[[], bool]) -> Iterator[None]:
        """Retry a step that runs out of memory in smaller pieces, where this process can."""
        step = self._state.step
        try:
            yield
        except Exception as error:
            if not (self._can_help(error) and undo_step()):
                raise
            traceback.clear_frames(error.__traceback__)  # they hold the activations
            self._lower()
            batches.reload()
        else:
            if self._state.step > step and self._note_fit():
                batches.reload()

    def _note_fit(self) -> bool:
        """After a step that has fitted. Returns whether the next is to try another size."""
        before = self._search
        if before.has_converged or self._state.updates < 2:  # the first has no optimizer state
            return False
        self._use(before.after_fit())
        if self._world.rank == 0:
            with suppress(OSError):
                save_search(self._plan, self._search, after="fit")
        return self._search.size != before.size

    def _can_help(self, error: BaseException) -> bool:
        return is_out_of_memory(error) and self._search.size > 1

    def _lower(self) -> None:
        failed = self._search
        save_search(self._plan, failed.after_failure(), after="failure")
        self._use(failed.after_failure())
        print(f"micro-batches of {failed.size} do not fit in memory; trying {self._search.size}")
        gc.collect()

    @contextmanager
    def restarting(self) -> Iterator[None]:
        """Turn running out of memory into a request to start again, if a smaller size is left."""
        try:
            yield
        except Exception as error:
            if is_out_of_memory(error) and self._search.size == 1:
                forget_search(self._plan)  # the size was not the cause, so a resume starts afresh
                raise MemoryError(f"even with one sample per pass: {error}") from error
            if self._plan.settings.debug or not self._can_help(error):
                raise
            self._lower()
            raise Restart from error

    def _use(self, search: MicroBatchSearch) -> None:
        self._search = search
        for source in self._sources:
            size = None if search.too_large is None else search.size
            source.split = replace(source.split, micro_batch_size=size)
        if self._world.rank == 0:
            with suppress(OSError):
                self._plan.run.update(micro_batch_size=search.size)
        if search.has_converged:
            notice(f"train.micro_batch_size=auto has come to {search.size}.")
