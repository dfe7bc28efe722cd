"""Check that a tensor-parallel model computes what the unsplit one does. `FSDP.prove` calls it.

A plan can be wrong and still run: cut a fused query, key and value in two, and each rank takes
parts of the one for the other. So the model runs twice on one batch. The first time, each colwise
layer's output is gathered and each rowwise layer's input is split again, which gives the unsplit
model's numbers without gathering its weights. The second time it runs as it will in training, and
the rowwise layers' inputs and the result must match.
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
from launcher.strategies.tensor_parallel.group import TensorParallelGroup
from launcher.strategies.tensor_parallel.plan import PLAN_KEY, Style

_MAX_COMPARED = 1 << 16  # elements of one tensor
_MIN_TOLERANCE = 1e-4
_ADVICE = (
    f"In {PLAN_KEY}, follow each colwise layer with a rowwise one, and leave both out unless all "
    "that lies between them treats each head or feature alone. A layer that gives N results side "
    "by side is colwise:N, and a number of heads is to be marked divide. Each rank needs whole "
    "heads, also of keys and values."
)

Activations = list[tuple[str, Tensor]]
"""Samples of what a pass has computed, each with a phrase that says what it is."""


def check_forward(
    tp_group: TensorParallelGroup, world: World, dtype: torch.dtype, run: Callable[[], Any]
) -> None:
    """Raise `Refusal` if the plan changes the model's result. All ranks must call it.

    `run` makes a pass without dropout, on a batch that all ranks share.
    """
    with torch.compiler.set_stance("force_eager"):
        with tp_group.undivided_attributes(), _gathered_activations(tp_group):
            expected = _record_activations(tp_group, run)
        try:
            mismatch = _first_difference(_record_activations(tp_group, run), expected, dtype)
        except (RuntimeError, ValueError, IndexError, AssertionError) as error:
            if is_out_of_memory(error):
                raise
            mismatch = f"the pass fails with {type(error).__name__}: {error}".splitlines()[0]
    if mismatch := next(filter(None, world.gather(mismatch)), None):
        raise Refusal(
            f"split between {tp_group.group.size} ranks, the model does not compute what it does "
            f"whole: {mismatch}.\n{_ADVICE}"
        )


@contextmanager
def _gathered_activations(tp_group: TensorParallelGroup) -> Iterator[None]:
    from torch.distributed.tensor import DTensor, Shard

    rank, ranks = tp_group.group.rank, tp_group.group.size

    def gather(style: Style, module: nn.Module, args: Any, output: Tensor) -> Tensor:
        whole = DTensor.from_local(output, tp_group.mesh, [Shard(-1)]).full_tensor()
        return Order(style.fused, ranks).undo(whole.movedim(-1, 0)).movedim(0, -1).contiguous()

    def cut(module: nn.Module, args: tuple[Tensor, ...]) -> Tensor:
        return args[0].chunk(ranks, -1)[rank].contiguous()

    with ExitStack() as hooks:
        for layer, style in tp_group.plan.layers.values():
            if style.has_replicated_io:
                continue
            if style.kind == "colwise":
                hooks.enter_context(layer.register_forward_hook(partial(gather, style)))
            else:
                hooks.enter_context(layer.register_forward_pre_hook(cut, prepend=True))
        yield


def _record_activations(tp_group: TensorParallelGroup, run: Callable[[], Any]) -> Activations:
    seen: Activations = []

    def record(what: str, tensor: Tensor) -> None:
        flat = tensor.detach().flatten()
        seen.append((what, flat[:: len(flat) // _MAX_COMPARED | 1].float().cpu().clone()))

    def record_input(path: str, module: nn.Module, args: Any) -> None:
        record(f"the input of {path}", args[0].to_local())

    with ExitStack() as hooks:
        for path, (layer, style) in tp_group.plan.layers.items():
            if style.kind == "rowwise":
                hooks.enter_context(layer.register_forward_pre_hook(partial(record_input, path)))
        for tensor in filter(torch.is_floating_point, flat_tensors(run())):
            record("its result", tensor)
    return seen


def _first_difference(seen: Activations, expected: Activations, dtype: torch.dtype) -> str | None:
    for number, ((what, got), (_, wanted)) in enumerate(zip(seen, expected, strict=False), 1):
        if got.shape != wanted.shape:
            return f"{what} has another shape"
        # Kernels may round differently for other shapes, and that adds up from layer to layer.
        limit = max(_MIN_TOLERANCE, 2 * torch.finfo(dtype).eps) * math.sqrt(number)
        is_finite = wanted.isfinite()  # a mask's -inf would make the error NaN, which passes
        difference = (got - wanted).where(is_finite, 0).nan_to_num(math.inf)
        error = difference.norm() / wanted.where(is_finite, 0).norm()
        if error > limit:
            return f"{what} is off by {error:.1e}"
    return None if len(seen) == len(expected) else "it calls other layers"
