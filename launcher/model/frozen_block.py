"""Shard one block of a frozen model over all ranks, and gather it for each of its calls.

A frozen model has no gradients and no optimizer, so this needs no engine and works beside any.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from launcher.base.callers import users_line
from launcher.distributed.torch_internals.collectives import all_gather_into
from launcher.distributed.torch_internals.modules import parameter_slots
from launcher.distributed.world import World
from launcher.model.building import slots_of
from launcher.model.placeholder import Placeholder

_ALIGNMENT = 256  # of each weight, in bytes, as a GPU's fastest kernels want it


class FrozenBlock:
    """This rank's share of a block's parameters, which lie end to end in one array of bytes.

    Once `keep` has had each parameter's value, `begin` takes the parameters out of the block.
    `on_release` gets the gathered weights by name before they are dropped, with any write to them.
    """

    def __init__(
        self,
        name: str,
        module: nn.Module,
        world: World,
        on_release: Callable[[dict[str, Tensor]], None],
    ) -> None:
        self.name, self.module, self._world = name, module, world
        self._on_release = on_release
        self._is_whole = False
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
        with torch.inference_mode(False):  # in which a tensor would not count its writes
            whole = self.shard.new_empty(len(self.shard) * self._world.size)
            all_gather_into(whole, self.shard, self._world.group)
            # `data` gives each weight a version counter of its own, which starts at 0.
            gathered = {
                key: whole[self._places[key]].view(like.dtype).view(like.shape).data
                for key, like in self._at_rest.items()
            }
        self._install(gathered)
        self._is_whole = True

    def _release(self, *_: Any) -> None:
        self._users = max(0, self._users - 1)  # an earlier hook may have raised before `_gather`
        if self._users or not self._is_whole:
            return
        used = {key: parameter_slots(module).get(name) for key, module, name in self._slots}
        self._install(self._at_rest)
        self._is_whole = False
        self._on_release({f"{self.name}.{key}": t for key, t in used.items() if t is not None})

    def _install(self, tensors: dict[str, Tensor]) -> None:
        for key, module, attribute in self._slots:
            parameter_slots(module)[attribute] = tensors[key]


class _AtRest(Placeholder):
    """Stands for a sharded weight, on its device."""

    @classmethod
    def like(cls, weight: Tensor, path: str, device: torch.device) -> Tensor:
        empty = torch.empty((), dtype=weight.dtype, device=device).expand(weight.shape)
        if type(empty) is not Tensor:  # it is being traced
            return empty
        (made := cls(empty, requires_grad=False)).path = path
        return made

    def complaint(self) -> str:
        return (
            f"{self.path} is used outside the call of its block{users_line()}, and this strategy "
            "shards it.\nCall the block, or use a strategy that keeps the weights whole."
        )
