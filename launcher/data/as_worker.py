"""Emulate a `DataLoader` worker for a data set that the launcher reads without its loader."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from launcher.base.attributes import GENERATORS
from launcher.distributed.torch_internals.loading import as_only_worker


@dataclass
class WorkerEmulation:
    """A context in which a data set sees itself in the only worker of a `DataLoader`.

    `get_worker_info()` reports one worker, so the data set leaves no samples to others, and
    `worker_init_fn` runs once in each process. Sources enter it around every read.
    """

    dataset: Any
    seed: int
    initialise: Callable[[int], None] | None  # the loader's `worker_init_fn`
    _initialised_in: int | None = None  # the id of the process that last ran `initialise`

    @contextmanager
    def __call__(self) -> Iterator[None]:
        with as_only_worker(self.dataset, self.seed):
            if self.initialise and self._initialised_in != os.getpid():
                self._initialise(self.initialise)
            yield

    def _initialise(self, initialise: Callable[[int], None]) -> None:
        """Run `worker_init_fn`. A forked process runs it again, to open its own files.

        The generators from the first call are kept, since those are the ones that are reseeded for
        each sample.
        """
        attributes = getattr(self.dataset, "__dict__", {})
        generators = {
            name: each for name, each in attributes.items() if isinstance(each, GENERATORS)
        }
        is_forked, self._initialised_in = self._initialised_in is not None, os.getpid()
        initialise(0)
        attributes.update(generators if is_forked else {})
