"""Run a recipe's `@after_step` methods on whole master weights, wherever those are kept."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from launcher.base.callers import users_line
from launcher.base.errors import Failure
from launcher.distributed.torch_internals import (
    parameter_slots,
    without_sharding_load_hooks,
    without_torch_function,
)
from launcher.model.operations import read_tensors
from launcher.strategies.full_tensors import by_name, copies_by_name, gather_full_tensor
from launcher.training.runner import ModelRunner


class AfterStepHooks:
    """Calls a recipe's `@after_step` methods."""

    def __init__(self, runner: ModelRunner) -> None:
        self._runner = runner
        self._weights = FullWeights(runner) if runner.hooks else None

    def __call__(self) -> None:
        runner = self._runner
        for name, given in runner.hooks.items():
            assert self._weights
            self._weights.run(name, partial(getattr(runner.recipe, name), runner.model), given)


class FullWeights:
    """Every rank runs a method, with the same seed, and keeps its own part of the result."""

    def __init__(self, runner: ModelRunner) -> None:
        self._runner, strategy = runner, runner.strategy
        has_copies = bool(strategy.capabilities.shards or strategy.working_shards())
        self._has_masters = not any(runner.world.gather(has_copies))

    @torch.no_grad()
    def run(self, name: str, method: Callable[[], None], given: set[str]) -> None:
        """Meanwhile, the model has the parameters that are named in `given` whole."""
        runner = self._runner
        runner.reseed(runner.recipe.step, name)
        if self._has_masters:  # the model's own parameters are those
            method()
            return
        with self._stand_ins(given), without_sharding_load_hooks(runner.model):
            runner.inspector.on_stand_ins(method, name)

    @contextmanager
    def on_rank_zero(self) -> Iterator[None]:
        """Meanwhile, rank 0 can call the model by itself. Writes to sharded weights are lost."""
        runner, strategy = self._runner, self._runner.strategy
        if "weights" not in strategy.capabilities.shards:
            yield
            return
        masters, stand_ins = by_name(strategy.shards()), {}
        for name, shape in runner.layout.shapes.items():
            whole = gather_full_tensor(masters[name], shape, strategy)
            if runner.world.rank == 0:
                dtype = strategy.precision.weight_dtype if whole.is_floating_point() else None
                learns = strategy.parameters[name].requires_grad
                stand_ins[name] = nn.Parameter(whole.to(dtype=dtype), learns)
        with ExitStack() as stack:
            if runner.world.rank == 0:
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
                stand_ins[name] = _Withheld(torch.empty(shape, device="meta"), learns)
                vars(stand_ins[name])["name_in_model"] = name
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


class _Withheld(nn.Parameter):
    """Stands for a parameter that the method has not asked for, and that is not gathered."""

    name_in_model: str

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        for tensor in read_tensors(func, args, kwargs or {}):
            if isinstance(tensor, cls):
                raise Failure(
                    f"an @after_step method uses {tensor.name_in_model}{users_line()}, and does "
                    "not name it.\nAdd it to the names, or give none, which gathers every weight."
                )
        with without_torch_function():
            return func(*args, **kwargs or {})
