"""Handle parameters that a loss does not use, such as an expert that no token was routed to.

torch gives those no gradient, and its optimizers skip them. An engine needs a gradient for every
parameter, from every rank, in one order. So `EngineStrategy`'s subclasses give it zeros, and before
the optimizer steps, `.grad` is reset to None on the parameters that no rank has used.
"""

from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from launcher.base.errors import Failure, some
from launcher.distributed.coalescing import CoalescedAllReduce
from launcher.distributed.world import World
from launcher.model.graph import unused

# A pass that skips a unit adds this and its own number to the unit's checksum, which so reflects
# both how many passes have skipped it and which.
_SKIP_OFFSET = 1 << 16


class UnusedParameterTracker:
    """Finds the parameters that no micro-batch of a step has used, on this rank and then on all.

    `units` lists the parameters that the engine all-gathers together. All ranks must skip a whole
    unit in the same passes, or they would exchange the wrong shards, so that is checked too.
    """

    def __init__(self, names: Sequence[str], units: Sequence[Sequence[str]], world: World) -> None:
        self._names, self._units, self._world = names, [unit for unit in units if unit], world
        self._reset()

    def _reset(self) -> None:
        self._passes, self._unused_so_far = 0, set(self._names)
        self._skip_checksums = [0] * len(self._units)

    @contextmanager
    def backward(self, loss: Tensor, parameters: Mapping[str, Tensor]) -> Iterator[set[str]]:
        """Enter it around a backward pass. It yields the names that `loss` does not depend on."""
        unused_names = set(unused(loss, parameters))
        self._passes += 1
        self._unused_so_far &= unused_names
        for number, unit in enumerate(self._units if unused_names else ()):
            if unused_names.issuperset(unit):
                self._skip_checksums[number] += _SKIP_OFFSET + self._passes
        with ExitStack() as hooks:
            for name in (name for name in unused_names if parameters[name].requires_grad):
                hooks.enter_context(
                    parameters[name].register_hook(partial(_refuse_reentrant_backward, name))
                )
            yield unused_names

    def find_unused_on_all_ranks(self, coalesced: CoalescedAllReduce) -> set[str]:
        """The parameters that no rank has used in this step. All ranks must call it, once a step.

        With several ranks, the returned set stays empty until `coalesced.send` is called.
        """
        names, locally_unused, checksums, ranks = (
            self._names,
            self._unused_so_far,
            self._skip_checksums,
            self._world.size,
        )
        self._reset()
        if ranks == 1:
            return locally_unused
        globally_unused: set[str] = set()

        def on_sums(totals: list[float]) -> None:
            for unit, local, total in zip(
                self._units, checksums, totals[len(names) :], strict=True
            ):
                if total != local * ranks:
                    raise Failure(
                        f"only some ranks' loss reaches {some(unit, 2)}, and under this strategy "
                        f"the ranks gather those weights together.\n{SAME_PATH_ADVICE}"
                    )
            globally_unused.update(
                n for n, total in zip(names, totals, strict=False) if total == ranks
            )

        coalesced.add(lambda: [*(name in locally_unused for name in names), *checksums], on_sums)
        return globally_unused


SAME_PATH_ADVICE = (
    "Keep the modules that it chooses among in an nn.ModuleList, inside one of the recipe's "
    "blocks() that every batch goes through. Or use a strategy that keeps the weights whole: ddp, "
    "colossalai, or deepspeed below stage 3."
)


def _refuse_reentrant_backward(name: str, gradient: Tensor) -> None:
    raise Failure(
        f"{name} gets its gradient from a backward pass inside the backward pass, which this "
        "strategy cannot follow.\n"
        "If the model checkpoints its own activations, it must pass use_reentrant=False."
    )


class OrderedGradients:
    """Passes gradients to a ZeRO engine in a fixed order, whatever order autograd has.

    ZeRO fills its buckets as gradients arrive, so ranks that take different paths through a model
    would otherwise add up the gradients of different parameters.
    """

    def __init__(
        self, groups: Sequence[Sequence[Tensor]], engine_handler: Callable[[Any, int], None]
    ):
        self._group_of = {id(p): number for number, group in enumerate(groups) for p in group}
        self._engine_handler = engine_handler
        self._waiting: deque[Tensor] = deque()
        self._ready: set[int] = set()

    def begin(self, parameters: Mapping[str, Tensor], unused_names: set[str]) -> None:
        """Call it before a backward pass. The order is last to first, as autograd's mostly is."""
        self._waiting = deque(reversed(list(parameters.values())))
        self._ready = {id(parameters[name]) for name in unused_names}

    def __call__(self, parameter: Tensor, group: int) -> None:
        """Replaces the engine's handler for a parameter whose gradient is ready."""
        self._ready.add(id(parameter))
        while self._waiting and id(self._waiting[0]) in self._ready:
            fill_missing_gradient(first := self._waiting.popleft())
            self._engine_handler(first, self._group_of[id(first)])


def fill_missing_gradient(parameter: Tensor) -> None:
    if parameter.grad is None:
        parameter.grad = torch.zeros_like(parameter)
