"""Show that a split model computes what the whole one does, or refuse its plan.

A plan can be wrong and still run: cut a fused query, key and value in two, and each rank takes
parts of the one for the other. So the model runs twice on one batch. The first time, each colwise
layer's output is gathered and each rowwise layer's input is cut again, which gives the whole
model's numbers without its weights. The second time, the rowwise layers must be given the same.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from launcher.base.errors import Refusal
from launcher.base.memory import is_out_of_memory
from launcher.base.nested import flat_tensors
from launcher.distributed.shard import Order
from launcher.distributed.world import World
from launcher.strategies.tensor_parallel.group import Splitting
from launcher.strategies.tensor_parallel.plan import KEY, Style

_MOST_COMPARED = 1 << 16  # elements of one tensor
_LEAST_ERROR = 1e-4
_FIX = (
    f"In {KEY}, follow each colwise layer with a rowwise one, and leave both out unless all that "
    "lies between them treats each head or feature alone. A layer that gives N results side by "
    "side is colwise:N, and a number of heads is to be marked divide. Each rank needs whole heads, "
    "also of keys and values."
)

Seen = list[tuple[str, Tensor]]
"""Samples of what a pass has computed, each with a phrase that says what it is."""


def prove(splitting: Splitting, world: World, dtype: torch.dtype, run: Callable[[], Any]) -> None:
    """`run` is a pass without dropout, on a batch that all ranks have. All must call it."""
    with torch.compiler.set_stance("force_eager"):
        with splitting.whole_counts(), _whole_activations(splitting):
            expected = _watched(splitting, run)
        try:
            fault = _first_difference(_watched(splitting, run), expected, dtype)
        except (RuntimeError, ValueError, IndexError, AssertionError) as error:
            if is_out_of_memory(error):
                raise
            fault = f"the pass fails with {type(error).__name__}: {error}".splitlines()[0]
    if fault := next(filter(None, world.gather(fault)), None):
        raise Refusal(
            f"split between {splitting.group.size} ranks, the model does not compute what it does "
            f"whole: {fault}.\n{_FIX}"
        )


@contextmanager
def _whole_activations(splitting: Splitting) -> Iterator[None]:
    from torch.distributed.tensor import DTensor, Shard

    rank, ranks = splitting.group.rank, splitting.group.size

    def gather(style: Style, module: nn.Module, args: Any, output: Tensor) -> Tensor:
        whole = DTensor.from_local(output, splitting.mesh, [Shard(-1)]).full_tensor()
        return Order(style.fused, ranks).undo(whole.movedim(-1, 0)).movedim(0, -1).contiguous()

    def cut(module: nn.Module, args: tuple[Tensor, ...]) -> Tensor:
        return args[0].chunk(ranks, -1)[rank].contiguous()

    with ExitStack() as hooks:
        for layer, style in splitting.layout.layers.values():
            if style.has_whole_ends:
                continue
            if style.kind == "colwise":
                hooks.enter_context(layer.register_forward_hook(partial(gather, style)))
            else:
                hooks.enter_context(layer.register_forward_pre_hook(cut, prepend=True))
        yield


def _watched(splitting: Splitting, run: Callable[[], Any]) -> Seen:
    seen: Seen = []

    def note(what: str, tensor: Tensor) -> None:
        flat = tensor.detach().flatten()
        seen.append((what, flat[:: len(flat) // _MOST_COMPARED | 1].float().cpu().clone()))

    def note_input(path: str, module: nn.Module, args: Any) -> None:
        note(f"the input of {path}", args[0].to_local())

    with ExitStack() as hooks:
        for path, (layer, style) in splitting.layout.layers.items():
            if style.kind == "rowwise":
                hooks.enter_context(layer.register_forward_pre_hook(partial(note_input, path)))
        for tensor in filter(torch.is_floating_point, flat_tensors(run())):
            note("its result", tensor)
    return seen


def _first_difference(seen: Seen, expected: Seen, dtype: torch.dtype) -> str | None:
    for number, ((what, got), (_, wanted)) in enumerate(zip(seen, expected, strict=False), 1):
        if got.shape != wanted.shape:
            return f"{what} has another shape"
        # Kernels may round differently for other shapes, and that adds up from layer to layer.
        limit = max(_LEAST_ERROR, 2 * torch.finfo(dtype).eps) * math.sqrt(number)
        error = (got - wanted).nan_to_num(
            math.inf
        ).norm() / wanted.norm()  # NaN if `wanted` has one
        if error > limit:
            return f"{what} is off by {error:.1e}"
    return None if len(seen) == len(expected) else "it calls other layers"
