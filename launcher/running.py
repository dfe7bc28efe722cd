"""`context`: what a recipe may know of the run that it is in, and a way to log text and images."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

Kind = Literal["text", "image"]


class Context:
    """The run in this process. Outside one, it is at step 0, and logs nothing."""

    def __init__(self) -> None:
        self.folder = Path()
        """The run's folder."""
        self.epoch = 0
        """That of the current step's batch, counted from 0."""
        self.total_steps: int | None = None
        """The run's length. If `train.epochs` decides it, it is None until training begins."""
        self.eval_set: str | None = None
        """The name of the set that is being evaluated, if `eval_data` gives several."""
        self.is_ema = False
        """Whether the weights that are being evaluated are the average of `train.ema`."""
        self.is_filler = False
        """In `loss` and `predict`: whether this pass only keeps the ranks in step, and so must
        not be counted."""
        self._step: Callable[[], int] = lambda: 0
        self._log: Callable[[Kind, str, Any], None] = lambda *_: None

    def __reduce__(self) -> str:
        return "context"  # a pickled recipe must find its own process's, and not a copy

    @property
    def step(self) -> int:
        """The current step, counted from 1."""
        return self._step()

    def log_text(self, name: str, text: str) -> None:
        """Keep a text for this step. Of several calls with one name, rank 0's first counts."""
        self._log("text", name, text)

    def log_image(self, name: str, image: Any) -> None:
        """The same for a PIL image, or for a tensor or an array of 1, 3 or 4 channels.

        Its values are bytes, or run from 0 to 1.
        """
        self._log("image", name, image)


context = Context()


def begin(
    folder: Path,
    total_steps: int | None,
    step: Callable[[], int],
    log: Callable[[Kind, str, Any], None] = lambda *_: None,
) -> None:
    """Point `context` at a run. This is for the launcher, and not for recipes."""
    vars(context).update(
        vars(Context()), folder=folder, total_steps=total_steps, _step=step, _log=log
    )
