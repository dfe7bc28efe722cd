from collections.abc import Callable, Generator, Iterator

from launcher.data.sources import Cursor, LocalBatch
from launcher.training.state import TrainerState


class BatchIterator(Iterator[LocalBatch]):
    """The training batches, from where the run stands. `load` is given that cursor and its step."""

    def __init__(
        self,
        load: Callable[[Cursor, int], Generator[LocalBatch, None, None]],
        trainer_state: TrainerState,
    ) -> None:
        self._load, self._trainer_state = load, trainer_state
        self._batches = load(trainer_state.cursor, trainer_state.step + 1)
        # A resume loads its first batch at once, which shows changed data.
        is_resumed = 0 < trainer_state.step < trainer_state.last_step
        self._ahead = [next(self._batches)] if is_resumed else []

    def __next__(self) -> LocalBatch:
        return self._ahead.pop() if self._ahead else next(self._batches)

    def reload(self) -> None:
        """Forget what has been loaded ahead, since the data set may have changed."""
        self.close()
        self._batches, self._ahead = (
            self._load(self._trainer_state.cursor, self._trainer_state.step + 1),
            [],
        )

    def close(self) -> None:
        self._batches.close()
