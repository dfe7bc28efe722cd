"""Support for schedule-free optimizers, which train one set of weights and evaluate an average.

Their `train()` and `eval()` switch the parameters between the two in place.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from launcher.optim.phase import Phase


def is_averaging(optimizer: Any) -> bool:
    return all(callable(getattr(optimizer, name, None)) for name in ("train", "eval"))


def averaging(phases: Sequence[Phase]) -> list[Any]:
    return [
        optimizer for phase in phases for optimizer in phase.optimizers if is_averaging(optimizer)
    ]


def start_training_weights(phases: Sequence[Phase]) -> None:
    for optimizer in averaging(phases):
        optimizer.train()


@contextmanager
def evaluation_weights(
    phases: Sequence[Phase], keep: Callable[[list[str]], None]
) -> Iterator[None]:
    """Temporarily switch the model to the averaged weights.

    Switching back is not exact, so `keep` is first called with the parameters that the caller must
    back up and restore.
    """
    for optimizer in averaging(phases):
        keep([name for phase in phases for name in phase.parameters])
        optimizer.eval()
    try:
        yield
    finally:
        start_training_weights(phases)
