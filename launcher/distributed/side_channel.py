"""Messages between ranks whose process group is stuck in a collective that will never finish."""

import itertools
import pickle
from datetime import timedelta
from typing import TypeVar

from launcher.distributed.torch_internals import default_store
from launcher.distributed.world import World

T = TypeVar("T")
_ROLL_CALL = timedelta(seconds=20)


class SideChannel(World):
    """A world whose `gather` and `broadcast` go through the rendezvous store, from any thread.

    Its first message is a roll call, which gives up soon if a rank is not there to answer.
    """

    def __init__(self, world: World, name: str) -> None:
        super().__init__(world.rank, world.size, world.device)
        self._name = f"launcher/{name}"
        self._numbers = itertools.count()

    def has_begun(self) -> bool:
        """Whether any rank has sent its first message."""
        return bool(default_store().check([self._name]))

    def gather(self, value: T) -> list[T]:
        if self.size == 1:
            return [value]
        store, number = default_store(), next(self._numbers)
        keys = [f"{self._name}/{number}/{rank}" for rank in range(self.size)]
        store.set(keys[self.rank], pickle.dumps(value))
        if number == 0:
            store.set(self._name, "")
            store.wait(keys, _ROLL_CALL)
        return [pickle.loads(store.get(key)) for key in keys]

    def broadcast(self, value: T, source: int = 0) -> T:
        return self.gather(value)[source]
