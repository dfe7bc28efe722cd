"""Random draws that do not depend on how a batch is split, to tell that from other dependences."""

from typing import Any

import torch
from torch import Tensor

from launcher.distributed.torch_internals.dispatch import TorchDispatchMode, without_torch_function
from launcher.running import bindings


def _shape_of(argument: Any) -> Any:
    return argument.shape if isinstance(argument, Tensor) else repr(argument)


class DrawsByRow(TorchDispatchMode):
    """Draws for the whole batch whatever has one row per sample, and keeps a micro-batch's rows."""

    def __init__(self, rows: range, total: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.rows = rows
        self.total = total
        self.history: list[
            Any
        ] = []  # each draw's operation and shapes, as made for the whole batch

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with without_torch_function():  # Gemini's parameters would take each call for a new use
            return self._call(func, args, kwargs or {})

    def _call(self, func: Any, args: Any, kwargs: Any) -> Any:
        is_draw = torch.Tag.nondeterministic_seeded in func.tags and "attention" not in str(func)
        if bindings.has_read_sample_seeds and kwargs.get("generator") is not None:
            is_draw = False  # it is one sample's own
        whole = list(map(self._for_whole_batch, args)) if is_draw else args
        if is_draw:
            self.history.append((func, list(map(_shape_of, whole))))
        if all(new is old for new, old in zip(whole, args, strict=True)):
            return func(*args, **kwargs)
        drawn = func(*whole, **kwargs)
        if not isinstance(drawn, Tensor):
            return func(*args, **kwargs)
        own = drawn[self.rows.start : self.rows.stop]
        return args[0].copy_(own) if drawn is whole[0] else own.clone()

    def _for_whole_batch(self, argument: Any) -> Any:
        count = len(self.rows)
        if isinstance(argument, Tensor) and argument.shape[:1] == (count,):
            return argument[(torch.arange(self.total) - self.rows.start) % count].contiguous()
        if isinstance(argument, list) and argument[:1] == [count]:  # a shape
            return [self.total, *argument[1:]]
        return argument
