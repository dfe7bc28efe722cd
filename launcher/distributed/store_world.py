"""Collectives for background and emergency checkpoints, when the process group is busy or stuck."""

import itertools
import math
import pickle
import time
from collections.abc import Callable
from typing import Any, TypeVar

from launcher.distributed.faults import PeerLost
from launcher.distributed.torch_internals.collectives import default_store
from launcher.distributed.world import World

T = TypeVar("T")
_MAX_POLL_SECONDS = 0.1


class StoreWorld(World):
    """A `World` whose `gather`, `collect` and `broadcast` go through the rendezvous store.

    Any thread may use it. All ranks must give it the same, unique `name`. An operation waits for
    the other ranks until `has_lost_peer` is true, and then raises `PeerLost`.
    """

    def __init__(self, world: World, name: str, has_lost_peer: Callable[[], bool]) -> None:
        super().__init__(world.rank, world.size, world.device)
        self._name = f"launcher/{name}"
        self._has_lost_peer = has_lost_peer
        self._sequence = itertools.count()
        # Look it up now: another thread may later replace rank 0's default process group.
        self._store: Any = default_store() if world.size > 1 else None

    def has_begun(self) -> bool:
        """Whether any rank has called `join`."""
        return bool(self._store.check([self._name]))

    def join(self, patience: float) -> None:
        """Announce this world, and raise `PeerLost` unless all ranks join it in so many seconds."""
        if self.size > 1:
            keys = self._post(None)
            self._store.set(self._name, "")
            self._wait_for(keys, patience)

    def gather(self, value: T) -> list[T]:
        return [value] if self.size == 1 else list(map(self._receive, self._post(value)))

    def collect(self, value: T) -> list[T]:
        if self.size == 1:
            return [value]
        keys = self._post(value)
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

    def _post(self, value: object) -> list[str]:
        """Send this rank's part of the next message. Returns all ranks' keys."""
        number = next(self._sequence)
        keys = [f"{self._name}/{number}/{rank}" for rank in range(self.size)]
        self._store.set(keys[self.rank], pickle.dumps(value))
        return keys

    def _receive(self, key: str) -> Any:
        self._wait_for([key])
        return pickle.loads(self._store.get(key))

    def _wait_for(self, keys: list[str], patience: float = math.inf) -> None:
        # Waiting inside the store would lock this process's other threads out of it.
        pause, deadline = 0.001, time.monotonic() + patience
        while not self._store.check(keys):
            if self._has_lost_peer() or time.monotonic() > deadline:
                raise PeerLost("another rank has not answered.")
            time.sleep(pause := min(_MAX_POLL_SECONDS, 1.5 * pause))
