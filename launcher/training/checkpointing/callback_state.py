"""The callbacks' state in a checkpoint. Rank 0's is saved, and every rank is given it."""

import pickle
from collections.abc import Mapping
from typing import Any, NamedTuple

from launcher.callback import Callback, overrides
from launcher.checkpoints import trees
from launcher.checkpoints.reader import Reader
from launcher.distributed.state import Collection, TrainState
from launcher.distributed.world import World
from launcher.framework import FRAMEWORK_CALLBACK
from launcher.runs.migrations import framework_state_in

KEY = "callbacks"


class _Held(NamedTuple):
    hook: str
    states: bytes  # pickled, as the quickest deep copy. It never leaves this process.
    has_seen_evaluation: bool


class CallbackState:
    """Captures and restores the `state_dict` of each callback, under its name in the config.

    A resumed run repeats an unfinished step, evaluation or change of epoch, with the hook that
    began it. So while one is under way, a checkpoint gets the state from before that hook.
    """

    def __init__(self, callbacks: Mapping[str, Callback]) -> None:
        self.callbacks = callbacks
        self.is_restored = False
        self.has_seen_evaluation = False  # of the current step
        self._stateful = {n: each for n, each in callbacks.items() if overrides(each, "state_dict")}
        self._held: _Held | None = None

    def hold(self, hook: str) -> None:
        """Until `release` is called for the same hook, checkpoints get the state as it is now."""
        if self._stateful and self._held is None:
            self._held = _Held(hook, pickle.dumps(self._states()), self.has_seen_evaluation)

    def release(self, hook: str) -> None:
        if self._held and self._held.hook == hook:
            self._held = None

    def _states(self) -> dict[str, Any]:
        return {name: each.state_dict() for name, each in self._stateful.items()}

    def capture(self, world: World) -> TrainState:
        """Every rank encodes its state, so that all fail together if that cannot be saved."""
        if not self._stateful:
            return TrainState({}, {})
        held, tensors = self._held, trees.TensorTable()
        states = pickle.loads(held.states) if held else self._states()
        saved = {
            "states": {
                name: trees.encode(state, f"the state_dict() of callbacks.{name}", tensors)
                for name, state in states.items()
            },
            "has_seen_evaluation": held.has_seen_evaluation if held else self.has_seen_evaluation,
        }
        return TrainState({KEY: Collection.whole(tensors if world.rank == 0 else {})}, {KEY: saved})

    def restore(self, reader: Reader, world: World) -> None:
        """A callback that the checkpoint does not know starts as it was built."""
        saved = reader.manifest.get(KEY, {})
        states = {
            name: trees.decode(tree, lambda key: reader.read(f"{KEY}/{key}"), world.device)
            for name, tree in saved.get("states", {}).items()
            if name in self.callbacks
        }
        if FRAMEWORK_CALLBACK in self.callbacks and (old := framework_state_in(reader.manifest)):
            states[FRAMEWORK_CALLBACK] = old
        for name, state in states.items():
            self.callbacks[name].load_state_dict(state)
        self.is_restored = True
        self.has_seen_evaluation = saved.get("has_seen_evaluation", False)
