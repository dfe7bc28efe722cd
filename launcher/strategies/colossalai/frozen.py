"""Shard the frozen weights, which Gemini would keep whole on every rank."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from launcher.distributed.shard import Shard, padded_slice
from launcher.distributed.torch_internals import all_gather_into, is_freed
from launcher.strategies.base import Setup


class _Weight(NamedTuple):
    shard: Tensor
    gathered: Tensor  # the parameter is a view of it; it has memory only while that is in use


class FrozenShards:
    """Gathers a frozen matrix for each use, forward and backward, and then frees it again.

    Gemini calls it as a `ColoParamOpHook`, around each operation on a parameter. A module's own
    weights stay for its whole call, in which ranks may use them unequally often, as experts do.
    Vectors are left whole: they would cost a message each, and save next to nothing.
    """

    def __init__(self, job: Setup, dtype: torch.dtype, is_active: Callable[[], bool]) -> None:
        self._world, self._is_active = job.world, is_active
        self._weights: dict[int, _Weight] = {}  # by the parameter's id
        self._in_call: set[int] = set()
        self._in_backward: set[int] = set()  # a recomputation must not free these
        self._frozen = {name: p for name, p in job.parameters.items() if not p.requires_grad}
        for parameter in self._frozen.values():
            if parameter.ndim > 1 and job.world.size > 1:
                self._divide(parameter, dtype)
        for module in job.objective.modules():
            if self._known(module.parameters(recurse=False)):
                module.register_forward_pre_hook(self._before_call)
                module.register_forward_hook(self._after_call, always_call=True)

    def _divide(self, parameter: Tensor, dtype: torch.dtype) -> None:
        """The shard is left empty, since the initial values are written to it later."""
        numel, ranks = parameter.numel(), self._world.size
        shard = torch.zeros(-(-numel // ranks), dtype=dtype, device=self._world.device)
        gathered = shard.new_empty(len(shard) * ranks)
        parameter.data = gathered[:numel].view(parameter.shape)
        gathered.untyped_storage().resize_(0)
        self._weights[id(parameter)] = _Weight(shard, gathered)

    @property
    def shards(self) -> list[Shard]:
        """What this rank holds of every frozen parameter."""
        return [self._shard_of(name, parameter) for name, parameter in self._frozen.items()]

    def _shard_of(self, name: str, parameter: Tensor) -> Shard:
        if (weight := self._weights.get(id(parameter))) is None:
            return Shard.whole(name, parameter)
        start, size = padded_slice(parameter.numel(), len(weight.shard), self._world.rank)
        return Shard(name, start, size, weight.shard)

    def release_all(self) -> None:
        """Free what a pass has left gathered, as one does that is cut short."""
        self._in_call.clear()
        self._in_backward.clear()
        self._release(set(self._weights))

    def pre_forward(self, parameters: Iterable[Tensor]) -> None:
        for key in self._known(parameters):
            shard, gathered = self._weights[key]
            if is_freed(gathered):
                gathered.untyped_storage().resize_(gathered.nbytes)
                all_gather_into(gathered, shard)

    def post_forward(self, parameters: Iterable[Tensor]) -> None:
        self._release(set(self._known(parameters)) - self._in_call - self._in_backward)

    def pre_backward(self, parameters: list[Tensor]) -> None:
        self.pre_forward(parameters)
        self._in_backward.update(self._known(parameters))

    def post_backward(self, parameters: list[Tensor]) -> None:
        self._in_backward.difference_update(self._known(parameters))
        self.post_forward(parameters)

    def rewrite_op(self, operation: Any) -> Any:
        return operation

    def _before_call(self, module: nn.Module, args: Any) -> None:
        if self._is_active():
            self.pre_forward(module.parameters(recurse=False))
            self._in_call.update(self._known(module.parameters(recurse=False)))

    def _after_call(self, module: nn.Module, args: Any, output: Any) -> None:
        self._in_call.difference_update(self._known(module.parameters(recurse=False)))
        self.post_forward(module.parameters(recurse=False))

    def _known(self, parameters: Iterable[Tensor]) -> list[int]:
        return [id(parameter) for parameter in parameters if id(parameter) in self._weights]

    def _release(self, keys: set[int]) -> None:
        for key in keys:
            self._weights[key].gathered.untyped_storage().resize_(0)
