"""`context`: what a recipe or a callback can know of its run, and ask of it."""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from launcher.base.errors import Failure

Kind = Literal["text", "image"]

STEP_COLUMNS = ("step", "loss", "lr", "grad_norm", "loss_scale", "skipped")
"""The names that the launcher itself logs for a step."""
SPEED_COLUMNS = ("samples_per_s", "items_per_s", "data_wait", "peak_memory", "tflops", "mfu")


@dataclass
class Requests:
    """What has been asked through `context` on this rank, and not yet shared with the others."""

    stop_reason: str | None = None
    save: bool = False
    values: dict[str, float] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.stop_reason or self.save or self.values)


@dataclass
class Bindings:
    """The launcher's side of `context`. The defaults are those of a process with no run."""

    recipe: Any = None  # whose `step` attribute is the one step counter that users see
    log_media: Callable[[Kind, str, Any], None] = lambda *_: None
    requests: Requests = field(default_factory=Requests)
    process: int | None = None  # the rank's own, while it trains
    is_between_updates: bool = False  # whether a callback or an `@after_step` method is running
    whole_model: Callable[[], AbstractContextManager[Any]] | None = None  # set for callbacks
    sample_seeds: Callable[[], list[int]] | None = None  # set during a pass
    has_read_sample_seeds: bool = False


bindings = Bindings()


class Context:
    """The run in this process. Outside a run it is at step 0, and requests have no effect."""

    def __init__(self) -> None:
        self.folder = Path()
        """The run's folder."""
        self.epoch = 0
        """The epoch of the current step's batch, counted from 0."""
        self.total_steps: int | None = None
        """The run's length. If `train.epochs` decides it, it is None until training begins."""
        self.eval_set: str | None = None
        """The name of the set that is being evaluated, if `eval_data` gives several."""
        self.is_ema = False
        """Whether the weights that are being evaluated are the average of `train.ema`."""
        self.is_filler = False
        """In `loss` and `predict`: whether this pass only keeps the ranks in step, and so must
        not be counted."""
        self.is_estimate = False
        """Whether `estimate` is tracing a step, on weights that have no values. A `@rollout` that
        needs values can then return its largest result without computing it."""

    def __reduce__(self) -> str:
        return "context"  # a pickled recipe must find its own process's, and not a copy

    @property
    def step(self) -> int:
        """The current step, counted from 1."""
        return 0 if bindings.recipe is None else int(bindings.recipe.step)

    @property
    def sample_seeds(self) -> list[int]:
        """In a rollout, a loss or `predict`: a 32-bit seed for each sample of the micro-batch.

        In training it follows from the run's seed, the step and the sample's place in the global
        batch. In an evaluation, it follows from the run's seed and the place in the data set.
        """
        if bindings.sample_seeds is None:
            raise Failure(
                "context.sample_seeds is for a @rollout, a loss and predict(), during a run.\n"
                "A data set or collate() can draw from the global generators, which are seeded."
            )
        bindings.has_read_sample_seeds = True
        return bindings.sample_seeds()

    def log(self, name: str, value: float) -> None:
        """Add a number to this step's metrics, from a callback or an `@after_step` method.

        The step is then logged. If the ranks give different values, the lowest rank's counts.
        """
        if bindings.process and not bindings.is_between_updates:
            raise Failure(
                "context.log() is for callbacks and @after_step methods.\n"
                "Return the value from loss() or score(), which makes it a mean over all ranks."
            )
        if is_reserved(name):
            raise Failure(
                f"context.log() cannot use the name {name}, which is kept for "
                f"{'evaluations' if name.startswith('eval_') else 'the launcher'}.\nChoose another."
            )
        _requests("log").values[name] = float(value)

    def stop(self, reason: str) -> None:
        """Complete the run after this step: evaluate, save and export. Any one rank may ask."""
        _requests("stop").stop_reason = str(reason) or "context.stop() was called"

    def save(self) -> None:
        """Write a checkpoint of this step. Any one rank may ask."""
        _requests("save").save = True

    def whole_model(self) -> AbstractContextManager[Any]:
        """In a callback: a context manager that gives the model with unsharded weights, to read.

        All ranks must enter it together. The model is in evaluation mode, and gradients are off.
        """
        if bindings.whole_model is None:
            raise Failure(
                "context.whole_model() is for the hooks of a callback.\n"
                "In a recipe, an @after_step method is given the model with whole weights."
            )
        return bindings.whole_model()

    def log_text(self, name: str, text: str) -> None:
        """Keep a text for this step. Of several calls with one name, rank 0's first counts."""
        bindings.log_media("text", name, text)

    def log_image(self, name: str, image: Any) -> None:
        """Keep an image for this step: a PIL image, or a tensor or array of 1, 3 or 4 channels.

        Its values are bytes, or run from 0 to 1.
        """
        bindings.log_media("image", name, image)


context = Context()


def is_reserved(name: str) -> bool:
    """Whether only the launcher, or an evaluation, may log a value under this name."""
    return name in STEP_COLUMNS or name in SPEED_COLUMNS or name.startswith("eval_")


def _requests(method: str) -> Requests:
    if bindings.process not in (None, os.getpid()):
        raise Failure(
            f"context.{method}() was called in a loader worker, which cannot reach the run.\n"
            "Call it from a callback, or use train.workers=0."
        )
    return bindings.requests


def begin(
    folder: Path,
    total_steps: int | None,
    log_media: Callable[[Kind, str, Any], None] = lambda *_: None,
) -> None:
    """Point `context` at a new run. This is for the launcher, and not for recipes."""
    vars(context).update(vars(Context()), folder=folder, total_steps=total_steps)
    vars(bindings).update(vars(Bindings(log_media=log_media)))


def set_position(step: int, epoch: int) -> None:
    """Set the position that users' code sees as `recipe.step`, `context.step` and `.epoch`."""
    bindings.recipe.step, context.epoch = step, epoch
