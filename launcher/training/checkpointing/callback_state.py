"""The callbacks' state in a checkpoint. Rank 0's is saved, and every rank is given it."""

from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import torch

from launcher.base.errors import Failure
from launcher.base.notices import notice
from launcher.callback import Callback, overrides
from launcher.checkpoints import trees
from launcher.checkpoints.reader import Reader
from launcher.distributed import state as stored
from launcher.framework import FRAMEWORK_CALLBACK
from launcher.records.migrations import framework_state_in

KEY = "callbacks"


class _Encoded(NamedTuple):
    """One callback's `state_dict`, or the reason why it cannot be saved."""

    tree: Any
    tensors: trees.TensorTable
    error: Exception | None = None


class _Held(NamedTuple):
    """The state from before the hook that began what is now under way."""

    hook: str
    states: dict[str, _Encoded]
    restore_recipe: Callable[[], None]
    has_seen_evaluation: bool


class CallbackState:
    """Captures and restores the `state_dict` of each callback, under its name in the config.

    A resumed run repeats an unfinished step, evaluation or change of epoch, with the hook that
    began it. So while one is under way, a checkpoint gets the state from before that hook.
    """

    def __init__(self, callbacks: Mapping[str, Callback], device: torch.device) -> None:
        self.callbacks = callbacks
        self.is_restored = False
        self.has_seen_evaluation = False  # of the current step
        self._device = device
        self._stateful = [name for name, each in callbacks.items() if overrides(each, "state_dict")]
        self._held: _Held | None = None

    @property
    def have_state(self) -> bool:
        return bool(self._stateful)

    def hold(self, hook: str, names: Collection[str], restore_recipe: Callable[[], None]) -> None:
        """Until `release`, checkpoints get these callbacks' state, and the recipe's, as of now."""
        if self._held is None:
            states = {name: self._encode(name) for name in self._stateful if name in names}
            for _, tensors, _ in states.values():
                tensors.update({key: tensor.clone() for key, tensor in tensors.items()})
            self._held = _Held(hook, states, restore_recipe, self.has_seen_evaluation)

    def release(self, hook: str) -> None:
        if self._held and self._held.hook == hook:
            self._held = None

    def roll_back(self) -> None:
        """Undo the held hook in this process, which is going to call it again."""
        if held := self._held:
            self._held = None
            held.restore_recipe()
            for name, (tree, tensors, error) in held.states.items():
                if error is None:
                    state = trees.decode(tree, tensors.__getitem__, self._device)
                    self.callbacks[name].load_state_dict(state)

    def _encode(self, name: str) -> _Encoded:
        tensors = trees.TensorTable(f"{self._stateful.index(name)}-")
        try:
            state = self.callbacks[name].state_dict()
            return _Encoded(
                trees.encode(state, f"the state_dict() of callbacks.{name}", tensors), tensors
            )
        except Exception as error:
            return _Encoded(None, trees.TensorTable(), error)

    def capture(self, rank: int, is_dry_run: bool) -> stored.TrainState:
        """Call this before the recipe's state is captured.

        A state that cannot be saved fails the dry run. Later, it must not cost the weights.
        """
        if not self.callbacks:
            return stored.TrainState({}, {})
        held = self._held.states if self._held else {}
        if self._held:
            self._held.restore_recipe()
        states = {name: held.get(name) or self._encode(name) for name in self._stateful}
        errors = {name: each.error for name, each in states.items() if each.error}
        for name, error in errors.items():
            if is_dry_run:
                raise error
            cause = str(error).partition("\n")[0] if isinstance(error, Failure) else repr(error)
            notice(f"warning: checkpoints lack the state of callbacks.{name}: {cause}")
        saved = {
            "states": {name: each.tree for name, each in states.items() if not each.error},
            "lost": list(errors),
            "has_seen_evaluation": (self._held or self).has_seen_evaluation,
        }
        tensors = {
            key: t for each in states.values() for key, t in each.tensors.items() if not rank
        }
        return stored.TrainState({KEY: stored.Collection.whole(tensors)}, {KEY: saved})

    def restore(self, reader: Reader) -> None:
        """A callback that the checkpoint does not know starts as it was built."""
        saved = reader.manifest.get(KEY, {})
        states = {
            name: trees.decode(tree, lambda key: reader.read(f"{KEY}/{key}"), self._device)
            for name, tree in saved.get("states", {}).items()
            if name in self.callbacks
        }
        if FRAMEWORK_CALLBACK in self.callbacks and (old := framework_state_in(reader.manifest)):
            states[FRAMEWORK_CALLBACK] = old
        for name, state in states.items():
            self.callbacks[name].load_state_dict(state)
        for name in self.callbacks.keys() & saved.get("lost", []):
            notice(f"warning: the state of callbacks.{name} could not be saved, so it starts anew.")
        self.is_restored = True
        self.has_seen_evaluation = saved.get("has_seen_evaluation", False)
