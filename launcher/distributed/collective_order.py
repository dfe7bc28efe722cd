"""Detect that ranks are about to call different collectives, before they do.

Calling a module is a collective where weights are sharded, and for a synchronised BatchNorm. Ranks
that call different modules abort, hang or, if the modules are equally large, silently mix up their
tensors.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from launcher.distributed.world import World

_FINISHED, _FAILED = -1, -2


class CollectiveMismatch(BaseException):
    """Raised on all ranks at once. It is no `Exception`, so that a model cannot swallow it."""

    def __init__(self, calls: Sequence[str | None], has_failure: bool) -> None:
        self.calls = calls  # the module that each rank was about to call, if any
        self.has_failure = has_failure


class CollectiveOrderCheck:
    """Before a call of any of `modules`, has the ranks check that they are all calling that one.

    Each check is an all-gather, so the `Inspector` enters `checking` only for some passes.
    """

    def __init__(
        self, world: World, modules: Mapping[str, nn.Module], is_collective: Callable[[Any], bool]
    ) -> None:
        """`is_collective` says whether calling one of the modules would communicate just then."""
        self._world, self._is_collective = world, is_collective
        self._names = list(modules) if world.size > 1 else []
        self._is_active = False
        for number, name in enumerate(self._names):
            hook = torch.compiler.disable(partial(self._before_call, number))
            modules[name].register_forward_pre_hook(hook, prepend=True)

    def __deepcopy__(self, memo: Any) -> "CollectiveOrderCheck":
        return self  # a copy of the model has its hooks too

    @property
    def is_needed(self) -> bool:
        return bool(self._names)

    @contextmanager
    def checking(self, *, propagate_errors: bool) -> Iterator[None]:
        """Check the calls inside this context, which all ranks must enter.

        With `propagate_errors`, one rank's error raises `CollectiveMismatch` on the others.
        """
        self._is_active = self.is_needed
        try:
            yield
        except Exception:
            if self.is_needed and propagate_errors:
                self._world.gather_numbers([_FAILED])
            raise
        finally:
            self._is_active = False
        if self.is_needed:
            self._compare(_FINISHED)

    def _before_call(self, number: int, module: nn.Module, args: Any) -> None:
        if self._is_active and self._is_collective(module):
            self._compare(number)

    def _compare(self, local: int) -> None:
        numbers = [int(row[0]) for row in self._world.gather_numbers([local])]
        if any(number != local for number in numbers):
            calls = [self._names[number] if number >= 0 else None for number in numbers]
            raise CollectiveMismatch(calls, _FAILED in numbers)
