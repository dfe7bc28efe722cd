"""The base class of callbacks: code that runs between training steps."""

from collections.abc import Mapping
from typing import Any


class Callback:
    """Override any of these hooks, and add the class with `+callbacks.NAME._target_=file.Class`.

    Callbacks run in the order in which the config lists them, on every rank, and never inside an
    update. They act on the run through `launcher.context`: `log`, `stop`, `save` and `whole_model`.
    They do not change the weights; a recipe's `@after_step` method does that.
    """

    def on_train_start(self) -> None:
        """Called once in each process, so again on a resume, after `load_state_dict`."""

    def on_train_end(self) -> None:
        """Called when the run has completed, after its last checkpoint and before the export."""

    def on_epoch_start(self) -> None:
        """Called once for each epoch, before its first step. A resume does not repeat it."""

    def on_epoch_end(self) -> None:
        """Called after an epoch's last step and evaluation, even if the run ends in mid-epoch."""

    def on_step_start(self) -> None:
        """Called before each step, once its batch has been loaded."""

    def on_step_end(self, metrics: Mapping[str, Any]) -> None:
        """Called after each step, skipped ones included, and before its row is logged.

        `metrics` has the step's loss, gradient norm and other values, over the global batch. They
        are computed only if they are read, which makes the host wait for the device.
        """

    def on_evaluation_start(self) -> None:
        """Called before each evaluation of a training run."""

    def on_evaluation_end(self, metrics: Mapping[str, float]) -> None:
        """Called with the evaluation's metrics, such as `eval_loss`."""

    def state_dict(self) -> dict[str, Any]:
        """What checkpoints are to hold: numbers, text, tensors, and lists and dicts of those.

        Rank 0's is saved and given to all ranks, so it survives a change of world size.
        """
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Called on a resume, with what `state_dict` gave."""


def overrides(callback: Callback, method: str) -> bool:
    """Whether a callback has its own version of a method."""
    own = getattr(callback, method)
    return getattr(own, "__func__", own) is not getattr(Callback, method)
