from collections.abc import Callable, Generator, Iterator

from launcher.data.sources import Cursor, LocalBatch
from launcher.training.state import Progress


class Feed(Iterator[LocalBatch]):
    """The training batches, from where the run stands. `load` is given that cursor and its step."""

    def __init__(
        self, load: Callable[[Cursor, int], Generator[LocalBatch, None, None]], progress: Progress
    ) -> None:
        self._load, self._progress = load, progress
        self._batches = load(progress.cursor, progress.step + 1)
        # A resume loads its first batch at once, which shows changed data.
        is_resumed = 0 < progress.step < progress.last_step
        self._ahead = [next(self._batches)] if is_resumed else []

    def __next__(self) -> LocalBatch:
        return self._ahead.pop() if self._ahead else next(self._batches)

    def reload(self) -> None:
        """Forget what has been loaded ahead, since the data set may have changed."""
        self.close()
        self._batches, self._ahead = self._load(self._progress.cursor, self._progress.step + 1), []

    def close(self) -> None:
        self._batches.close()
