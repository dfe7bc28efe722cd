"""Optimizers that train on one set of weights and evaluate an average, as schedule-free ones do.

Their `train()` and `eval()` move the weights from one to the other in place.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from launcher.training.phase import Phase


def is_averaging(optimizer: Any) -> bool:
    return all(callable(getattr(optimizer, name, None)) for name in ("train", "eval"))


def _averaging(phase: Phase) -> list[Any]:
    return list(filter(is_averaging, phase.optimizers))


def start_training_weights(phase: Phase) -> None:
    for optimizer in _averaging(phase):
        optimizer.train()


@contextmanager
def evaluation_weights(phase: Phase, keep: Callable[[list[str]], None]) -> Iterator[None]:
    """Give the model the weights to evaluate.

    The way back rounds, so `keep` is first given the parameters that the caller must restore.
    """
    for optimizer in _averaging(phase):
        keep(list(phase.parameters))
        optimizer.eval()
    try:
        yield
    finally:
        start_training_weights(phase)
