"""Give users' code a model with unsharded weights, wherever the strategy keeps them."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook

from launcher.base.callers import users_line
from launcher.base.errors import Failure, some
from launcher.distributed.torch_internals.modules import (
    parameter_slots,
    without_sharding_load_hooks,
)
from launcher.distributed.transfers import read_scalars
from launcher.inspection.writes import bit_checksum
from launcher.model.placeholder import Placeholder
from launcher.optim.phase import Phase
from launcher.running import bindings
from launcher.strategies.full_tensors import by_name, copies_by_name, gather_full_tensor
from launcher.training.runner import ModelRunner


class AfterStepHooks:
    """Calls a recipe's `@after_step` methods, for `TrainStep`."""

    def __init__(self, runner: ModelRunner) -> None:
        self._runner = runner
        self._weights = FullWeights(runner) if runner.hooks else None

    def __call__(self) -> None:
        runner = self._runner
        for name, given in runner.hooks.items():
            assert self._weights
            bindings.is_between_updates = True
            self._weights.run(name, partial(getattr(runner.recipe, name), runner.model), given)
            bindings.is_between_updates = False


class FullWeights:
    """Puts all-gathered copies of the master weights, called stand-ins, in the model for a while.

    Where the model's own parameters are the whole master weights, as under DDP, it copies nothing.
    All ranks call each method together.
    """

    def __init__(self, runner: ModelRunner) -> None:
        self._runner, strategy = runner, runner.strategy
        has_copies = bool(strategy.capabilities.shards or strategy.working_shards())
        self._has_masters = not any(runner.world.gather(has_copies))

    @torch.no_grad()
    def run(self, name: str, method: Callable[[], None], given: set[str]) -> None:
        """Call a method that may write to the parameters that are named in `given`.

        Every rank calls it with the same seed, and keeps its own shards of the result.
        """
        runner = self._runner
        runner.reseed(runner.step, name)
        if self._has_masters:
            method()
            return
        with self._stand_ins(given), without_sharding_load_hooks(runner.model):
            runner.inspector.on_stand_ins(method, name)

    @contextmanager
    def for_reading(self, phases: Sequence[Phase]) -> Iterator[nn.Module]:
        """`context.whole_model`: each rank can read and call the model, as in an evaluation."""
        runner, model = self._runner, self._runner.model
        with ExitStack() as stack:
            stack.enter_context(runner.evaluation_mode(phases, is_saved=False))
            if self._has_masters:  # so that a backward pass in the block adds nothing to a step
                stack.callback(runner.strategy.discard_gradients)
            else:
                stack.enter_context(self._without_engine(on_this_rank=True))
            if runner.world.data is not runner.world:
                refuse = partial(_refuse_call, set(model.modules()))
                stack.enter_context(register_module_forward_pre_hook(refuse))
            before = _fingerprints(model)
            with runner.local_inference(runner.step, "whole_model"):
                yield model
            _check_unchanged(before, _fingerprints(model))

    @contextmanager
    def on_rank_zero(self) -> Iterator[None]:
        """Meanwhile, rank 0 can call the model by itself. Writes to sharded weights are lost."""
        if "weights" not in self._runner.strategy.capabilities.shards:
            yield
            return
        with self._without_engine(on_this_rank=self._runner.world.rank == 0):
            yield

    def for_calling(self) -> AbstractContextManager[None]:
        """Meanwhile, each rank can call the model by itself, on the weights that a pass gets."""
        return self._without_engine(on_this_rank=True, dtype=self._dtype_in_passes)

    @property
    def gathered_bytes(self) -> int:
        """What `for_calling` takes."""
        elements = sum(map(math.prod, self._runner.layout.shapes.values()))
        frozen = sum(block.nbytes for block in self._runner.frozen.blocks)
        return elements * self._dtype_in_passes.itemsize + frozen

    @property
    def _dtype_in_passes(self) -> torch.dtype:
        strategy, precision = self._runner.strategy, self._runner.strategy.precision
        is_half = strategy.computes_on_half_weights
        return precision.compute_dtype if is_half else precision.weight_dtype

    @contextmanager
    def _without_engine(
        self, on_this_rank: bool, dtype: torch.dtype | None = None
    ) -> Iterator[None]:
        """Every rank joins the all-gathers, and some or all then get a plain model."""
        runner, strategy = self._runner, self._runner.strategy
        masters, stand_ins = by_name(strategy.shards()), {}
        dtype = dtype or strategy.precision.weight_dtype
        for name, shape in runner.layout.shapes.items():
            whole = gather_full_tensor(masters[name], shape, strategy)
            if on_this_rank:
                whole = whole.to(dtype) if whole.is_floating_point() else whole
                is_trainable = strategy.parameters[name].requires_grad
                stand_ins[name] = nn.Parameter(whole, is_trainable)
        with ExitStack() as stack:
            stack.enter_context(runner.frozen.gathered())
            if on_this_rank:
                stack.enter_context(self._swapped_in(stand_ins))
                stack.enter_context(runner.engine_hooks.suspended())
                stack.enter_context(without_sharding_load_hooks(runner.model))
            yield

    @contextmanager
    def _swapped_in(self, stand_ins: Mapping[str, nn.Parameter]) -> Iterator[list[str]]:
        """Gives a list that afterwards names the stand-ins which something else has replaced."""
        slots = [
            (name, parameter_slots(each), key) for name, each, key in self._runner.layout.slots
        ]
        own = [dict.get(held, key) for _, held, key in slots]
        for name, held, key in slots:
            held[key] = stand_ins[name]
        replaced: list[str] = []
        try:
            yield replaced
        finally:
            for (name, held, key), parameter in zip(slots, own, strict=True):
                replaced += [name] * (dict.get(held, key) is not stand_ins[name])
                held[key] = parameter

    @contextmanager
    def _stand_ins(self, given: set[str]) -> Iterator[None]:
        """Put whole copies of some parameters in the model, and afterwards train on from those."""
        layout, strategy = self._runner.layout, self._runner.strategy
        strategy.settle()
        masters, stand_ins = by_name(strategy.shards()), {}
        for name, shape in layout.shapes.items():
            learns = strategy.parameters[name].requires_grad
            if name in given:
                stand_ins[name] = nn.Parameter(
                    gather_full_tensor(masters[name], shape, strategy), learns
                )
            else:
                stand_ins[name] = _NotGathered(torch.empty(shape, device="meta"), learns)
                vars(stand_ins[name])["path"] = name
        with self._swapped_in(stand_ins) as replaced:
            yield
        if replaced:
            raise Failure(
                f"an @after_step method has put another tensor in the place of {replaced[0]}.\n"
                "Write to the one that is there, with copy_()."
            )
        copies = copies_by_name(strategy)
        for name, tensor in stand_ins.items():
            strategy.parameters[name].requires_grad = tensor.requires_grad
            for shard in copies[name] if name in given else ():
                shard.copy_from(tensor)


def _fingerprints(model: nn.Module) -> dict[str, tuple[Tensor, bool]]:
    return {n: (bit_checksum(p.detach()), p.requires_grad) for n, p in model.named_parameters()}


def _check_unchanged(
    before: Mapping[str, tuple[Tensor, bool]], after: Mapping[str, tuple[Tensor, bool]]
) -> None:
    names = [name for name in before if name in after and before[name][1] == after[name][1]]
    are_equal = read_scalars([before[name][0] == after[name][0] for name in names])
    same = {name for name, is_equal in zip(names, are_equal, strict=True) if is_equal}
    if changed := [name for name in before if name not in same]:
        raise Failure(
            f"a callback changes or freezes {some(changed)} in context.whole_model(), which is for "
            "reading.\nChange weights in an @after_step method of the recipe."
        )


def _refuse_call(own: set[nn.Module], module: nn.Module, arguments: Any) -> None:
    if module in own:
        raise Failure(
            "a callback calls the model, whose blocks strategy.tensor_parallel has split.\n"
            "Call it in the recipe's predict(). A callback can still read its weights."
        )


class _NotGathered(Placeholder):
    """Stands for a parameter that the method has not asked for, and that is not gathered."""

    def complaint(self) -> str:
        return (
            f"an @after_step method uses {self.path}{users_line()}, and does not name it.\n"
            "Add it to the names, or give none, which gathers every weight."
        )
