"""Give a `DataLoader`'s data set what it expects of a worker, in whichever process reads it."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from launcher.base.attributes import GENERATORS
from launcher.distributed.torch_internals import as_only_worker


@dataclass
class WorkerEmulation:
    """The data set finds that it has one worker, so it never leaves samples to another."""

    dataset: Any
    seed: int
    initialise: Callable[[int], None] | None  # the loader's `worker_init_fn`
    _initialised_in: int | None = None  # the id of a process

    @contextmanager
    def __call__(self) -> Iterator[None]:
        with as_only_worker(self.dataset, self.seed):
            if self.initialise and self._initialised_in != os.getpid():
                self._initialise(self.initialise)
            yield

    def _initialise(self, initialise: Callable[[int], None]) -> None:
        """A forked worker does it again, for the files that it opens. It keeps the generators that
        the first call has made, since those are the ones that are reseeded for each sample.
        """
        attributes = getattr(self.dataset, "__dict__", {})
        generators = {
            name: each for name, each in attributes.items() if isinstance(each, GENERATORS)
        }
        is_forked, self._initialised_in = self._initialised_in is not None, os.getpid()
        initialise(0)
        attributes.update(generators if is_forked else {})
