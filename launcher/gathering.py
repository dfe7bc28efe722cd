"""`gather`, for a loss that couples the samples of a batch."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

Answer = Callable[[tuple[Any, ...]], tuple[Any, ...]]

_current = SimpleNamespace(answer=None)


@contextmanager
def answering(answer: Answer) -> Iterator[None]:
    """Have `gather` ask `answer` meanwhile. This is for the launcher, and not for recipes."""
    _current.answer = answer
    try:
        yield
    finally:
        _current.answer = None


def gather(*rows: Any) -> Any:
    """The rows of the whole global batch, given tensors with one row for each sample of `batch`.

    Call it once in a loss, outside any block. The update is then that of one undivided batch,
    whatever the ranks and the micro-batch. One argument gives one tensor, and several give a
    tuple. Outside a run, it returns its arguments.
    """
    whole = rows if _current.answer is None else _current.answer(rows)
    return whole[0] if len(rows) == 1 else whole
