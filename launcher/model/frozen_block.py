"""Shard one block of a frozen model over all ranks, and gather it for each of its calls.

A frozen model has no gradients and no optimizer, so this needs no engine and works beside any.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from launcher.base.callers import users_line
from launcher.base.errors import Failure
from launcher.distributed.torch_internals import (
    all_gather_into,
    parameter_slots,
    without_torch_function,
)
from launcher.distributed.world import World
from launcher.model.building import slots_of
from launcher.model.operations import read_tensors

_ALIGNMENT = 256  # of each weight, in bytes, as a GPU's fastest kernels want it


class FrozenBlock:
    """This rank's share of a block's parameters, which lie end to end in one array of bytes.

    Once `keep` has had each parameter's value, `begin` takes the parameters out of the block.
    """

    def __init__(self, name: str, module: nn.Module, world: World) -> None:
        self.name, self.module, self._world = name, module, world
        self._slots = slots_of(module)
        self._places: dict[str, slice] = {}
        self._at_rest: dict[str, Tensor] = {}
        self.nbytes = 0
        for key, parameter in module.named_parameters():
            self._places[key] = slice(self.nbytes, self.nbytes + parameter.nbytes)
            self._at_rest[key] = _AtRest.like(parameter, f"{name}.{key}", world.device)
            self.nbytes += -(-parameter.nbytes // _ALIGNMENT) * _ALIGNMENT
        size = -(-self.nbytes // world.size)
        self.shard = torch.zeros(size, dtype=torch.uint8, device=world.device)
        self._users = 0  # the calls and contexts that need the block whole

    def keep(self, key: str, value: Tensor) -> None:
        first, place = self._world.rank * len(self.shard), self._places[key]
        start, stop = max(first, place.start), min(first + len(self.shard), place.stop)
        if start < stop:
            data = value.reshape(-1).view(torch.uint8)
            self.shard[start - first : stop - first] = data[
                start - place.start : stop - place.start
            ]

    def begin(self) -> None:
        self._install(self._at_rest)
        gather, release = map(torch.compiler.disable, (self._gather, self._release))
        self.module.register_forward_pre_hook(gather, prepend=True)
        self.module.register_forward_hook(release, always_call=True)

    @contextmanager
    def gathered(self) -> Iterator[None]:
        """All ranks must enter it. Meanwhile, each can call the block by itself."""
        self._gather()
        try:
            yield
        finally:
            self._release()

    def _gather(self, *_: Any) -> None:
        self._users += 1
        if self._users > 1:
            return
        whole = self.shard.new_empty(len(self.shard) * self._world.size)
        all_gather_into(whole, self.shard, self._world.group)
        self._install(
            {
                key: whole[self._places[key]].view(like.dtype).view(like.shape)
                for key, like in self._at_rest.items()
            }
        )

    def _release(self, *_: Any) -> None:
        self._users = max(0, self._users - 1)  # an earlier hook may have raised before `_gather`
        if not self._users:
            self._install(self._at_rest)

    def _install(self, tensors: dict[str, Tensor]) -> None:
        for key, module, attribute in self._slots:
            parameter_slots(module)[attribute] = tensors[key]


class _AtRest(nn.Parameter):
    """Has a sharded weight's shape, dtype and device, and refuses to be read."""

    name_in_recipe: str

    @classmethod
    def like(cls, weight: Tensor, name: str, device: torch.device) -> Tensor:
        empty = torch.empty((), dtype=weight.dtype, device=device).expand(weight.shape)
        if type(empty) is not Tensor:  # it is being traced
            return empty
        (made := cls(empty, requires_grad=False)).name_in_recipe = name
        return made

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        for tensor in read_tensors(func, args, kwargs or {}):
            if isinstance(tensor, cls):
                raise Failure(
                    f"{tensor.name_in_recipe} is used outside the call of its block{users_line()}, "
                    "and this strategy shards it.\nCall the block, or use a strategy that keeps "
                    "the weights whole."
                )
        with without_torch_function():
            return func(*args, **kwargs or {})
