"""`Streams`: what a recipe returns for data that comes in many parts, each read sequentially."""

import copy
import os
from collections.abc import Iterable, Iterator
from typing import Any

from launcher.base.errors import Refusal


class Streams:
    """A data set of iterables, such as one for each file, of which a rank reads only its own.

    A part must start from its beginning each time that it is iterated. If it has `state_dict` and
    `load_state_dict`, a resume uses them, and if it has `set_epoch`, it is told each epoch.
    """

    def __init__(self, parts: Iterable[Iterable[Any]]) -> None:
        self.parts = list(parts)
        if not self.parts:
            raise Refusal("Streams was given no part.")
        for part in self.parts:
            is_iterable = isinstance(part, Iterable) or hasattr(part, "__getitem__")
            if isinstance(part, str | bytes | os.PathLike | Iterator) or not is_iterable:
                raise Refusal(
                    f"Streams was given a {type(part).__name__} as a part.\nGive objects whose "
                    "__iter__ opens a file and yields its samples, so that each can be read again."
                )

    def __iter__(self) -> Iterator[Any]:
        for part in self.parts:
            yield from fresh_part(part)


def fresh_part(part: Any) -> Any:
    """The part to iterate: a copy if it is stateful, so that the next epoch starts afresh."""
    return copy.copy(part) if hasattr(part, "load_state_dict") else part
