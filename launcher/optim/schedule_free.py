"""Optimizers that train on one set of weights and evaluate an average, as schedule-free ones do.

Their `train()` and `eval()` move the weights from one to the other in place.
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
    """Give the model the weights to evaluate.

    The way back rounds, so `keep` is first given the parameters that the caller must restore.
    """
    for optimizer in averaging(phases):
        keep([name for phase in phases for name in phase.parameters])
        optimizer.eval()
    try:
        yield
    finally:
        start_training_weights(phases)
