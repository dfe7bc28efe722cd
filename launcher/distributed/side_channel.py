"""Messages between ranks whose process group is in use by another thread, or stuck."""

import itertools
import pickle
import time
from datetime import timedelta
from typing import Any, TypeVar

from launcher.distributed.torch_internals import default_store
from launcher.distributed.world import World

T = TypeVar("T")
_ROLL_CALL = timedelta(minutes=10)  # a rank that is slow to load its batch answers only then
_LONGEST_PAUSE = 0.25


class SideChannel(World):
    """A world whose `gather`, `collect` and `broadcast` go through the rendezvous store.

    Any thread may use it. If its first message is a `gather`, that is a roll call, which gives up
    if a rank is not there to answer.
    """

    def __init__(self, world: World, name: str) -> None:
        super().__init__(world.rank, world.size, world.device)
        self._name = f"launcher/{name}"
        self._numbers = itertools.count()

    def has_begun(self) -> bool:
        """Whether any rank has answered the roll call."""
        return bool(default_store().check([self._name]))

    def gather(self, value: T) -> list[T]:
        if self.size == 1:
            return [value]
        number, keys = self._post(value)
        if number == 0:
            default_store().set(self._name, "")
            default_store().wait(keys, _ROLL_CALL)
        return list(map(_receive, keys))

    def collect(self, value: T) -> list[T]:
        if self.size == 1:
            return [value]
        _, keys = self._post(value)
        if self.rank:
            return [value]
        values = list(map(_receive, keys))
        for key in keys:
            default_store().delete_key(key)
        return values

    def broadcast(self, value: T, source: int = 0) -> T:
        if self.size == 1:
            return value
        key = f"{self._name}/{next(self._numbers)}"
        if self.rank == source:
            default_store().set(key, pickle.dumps(value))
        received: T = _receive(key)
        return received

    def _post(self, value: object) -> tuple[int, list[str]]:
        """Send this rank's part of the next message. Returns its number and all ranks' keys."""
        number = next(self._numbers)
        keys = [f"{self._name}/{number}/{rank}" for rank in range(self.size)]
        default_store().set(keys[self.rank], pickle.dumps(value))
        return number, keys


def _receive(key: str) -> Any:
    # Waiting inside the store would lock this process's other threads out of it.
    store, pause = default_store(), 0.001
    while not store.check([key]):
        time.sleep(pause := min(_LONGEST_PAUSE, 1.5 * pause))
    return pickle.loads(store.get(key))
