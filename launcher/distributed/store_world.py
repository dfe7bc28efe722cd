"""Collectives for background and emergency checkpoints, when the process group is busy or stuck."""

import itertools
import pickle
import time
from datetime import timedelta
from typing import Any, TypeVar

from launcher.distributed.torch_internals import default_store
from launcher.distributed.world import World

T = TypeVar("T")
_JOIN_TIMEOUT = timedelta(minutes=10)  # a rank that is slow to load its batch joins only then
_MAX_POLL_SECONDS = 0.25


class StoreWorld(World):
    """A `World` whose `gather`, `collect` and `broadcast` go through the rendezvous store.

    Any thread may use it. All ranks must give it the same, unique `name`. If its first operation is
    a `gather`, that one times out unless every rank joins it. Later ones wait for ever.
    """

    def __init__(self, world: World, name: str) -> None:
        super().__init__(world.rank, world.size, world.device)
        self._name = f"launcher/{name}"
        self._sequence = itertools.count()
        # Look it up now: another thread may later replace rank 0's default process group.
        self._store: Any = default_store() if world.size > 1 else None

    def has_begun(self) -> bool:
        """Whether any rank has entered the first `gather`."""
        return bool(self._store.check([self._name]))

    def gather(self, value: T) -> list[T]:
        if self.size == 1:
            return [value]
        number, keys = self._post(value)
        if number == 0:
            self._store.set(self._name, "")
            self._store.wait(keys, _JOIN_TIMEOUT)
        return list(map(self._receive, keys))

    def collect(self, value: T) -> list[T]:
        if self.size == 1:
            return [value]
        _, keys = self._post(value)
        if self.rank:
            return [value]
        values = list(map(self._receive, keys))
        for key in keys:
            self._store.delete_key(key)
        return values

    def broadcast(self, value: T, source: int = 0) -> T:
        if self.size == 1:
            return value
        key = f"{self._name}/{next(self._sequence)}"
        if self.rank == source:
            self._store.set(key, pickle.dumps(value))
        received: T = self._receive(key)
        return received

    def _post(self, value: object) -> tuple[int, list[str]]:
        """Send this rank's part of the next message. Returns its number and all ranks' keys."""
        number = next(self._sequence)
        keys = [f"{self._name}/{number}/{rank}" for rank in range(self.size)]
        self._store.set(keys[self.rank], pickle.dumps(value))
        return number, keys

    def _receive(self, key: str) -> Any:
        # Waiting inside the store would lock this process's other threads out of it.
        pause = 0.001
        while not self._store.check([key]):
            time.sleep(pause := min(_MAX_POLL_SECONDS, 1.5 * pause))
        return pickle.loads(self._store.get(key))
