"""Shard the frozen weights for the `Gemini` strategy. The engine would replicate them."""

import zlib
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from launcher.base.errors import Failure
from launcher.base.nested import flat_tensors
from launcher.distributed.coalescing import CoalescedAllReduce
from launcher.distributed.shard import Shard, padded_slice
from launcher.distributed.torch_internals.autograd import next_node_number
from launcher.distributed.torch_internals.collectives import all_gather_into
from launcher.distributed.torch_internals.tensors import is_freed
from launcher.strategies.base import Setup


class _Weight(NamedTuple):
    """One sharded frozen matrix."""

    name: str
    shard: Tensor
    gathered: Tensor  # the parameter is a view of it; it has memory only while that is in use


class _Call(NamedTuple):
    """One call of a module that has frozen matrices of its own."""

    keys: list[int]  # the ids of those matrices
    first_node: int  # the number of the first autograd node that it has made


class FrozenShards:
    """All-gathers a module's frozen matrices for its call, and for that call's backward pass.

    All ranks thus gather the same matrices, even if each uses only some, as with experts. For a use
    outside its module, Gemini calls this as a `ColoParamOpHook`, around each operation on a
    parameter. Vectors are not sharded: each would cost a collective, and save next to nothing.
    """

    def __init__(self, job: Setup, dtype: torch.dtype, is_active: Callable[[], bool]) -> None:
        self._world, self._is_active = job.world, is_active
        self._weights: dict[int, _Weight] = {}  # by the parameter's id
        self._forward_calls: list[_Call] = []
        self._backward_calls: list[_Call] = []
        self._in_backward_operation: set[int] = set()  # a recomputation must not free these
        self._order_checksum = 0  # of the names gathered since the last comparison
        self._frozen = {name: p for name, p in job.parameters.items() if not p.requires_grad}
        self._integers = {p: p.dtype for p in self._frozen.values() if not p.is_floating_point()}
        for name, parameter in self._frozen.items():
            if parameter.ndim > 1 and parameter.is_floating_point() and job.world.size > 1:
                self._shard(name, parameter, dtype)
        for module in job.objective.modules():
            if self._sharded_ids(module.parameters(recurse=False)):
                module.register_forward_pre_hook(self._before_call)
                module.register_forward_hook(self._after_call, always_call=True)

    def _shard(self, name: str, parameter: Tensor, dtype: torch.dtype) -> None:
        """The shard is left empty, since the initial values are written to it later."""
        numel, ranks = parameter.numel(), self._world.size
        shard = torch.zeros(-(-numel // ranks), dtype=dtype, device=self._world.device)
        gathered = shard.new_empty(len(shard) * ranks)
        parameter.data = gathered[:numel].view(parameter.shape)
        gathered.untyped_storage().resize_(0)
        self._weights[id(parameter)] = _Weight(name, shard, gathered)

    def restore_integers(self) -> None:
        """As it starts, the engine casts every frozen parameter to half precision."""
        for parameter, dtype in self._integers.items():
            parameter.data = parameter.data.to(dtype)

    @property
    def shards(self) -> list[Shard]:
        """What this rank holds of every frozen parameter."""
        return [self._shard_of(name, parameter) for name, parameter in self._frozen.items()]

    def _shard_of(self, name: str, parameter: Tensor) -> Shard:
        if (weight := self._weights.get(id(parameter))) is None:
            return Shard.whole(name, parameter)
        start, size = padded_slice(parameter.numel(), len(weight.shard), self._world.rank)
        return Shard(name, start, size, weight.shard)

    def compare_order(self, coalesced: CoalescedAllReduce) -> None:
        """Add a check to the step's all-reduce that all ranks have gathered the same weights."""

        def check(sums: list[float]) -> None:
            if sums[0] ** 2 != self._world.size * sums[1]:  # nonzero variance: the checksums differ
                raise Failure(
                    "the ranks have used different frozen weights, which Gemini shards.\n"
                    "Use each inside the call of its own module, and let the loss depend on that "
                    "call on all ranks; or use strategy=colossalai."
                )

        if self._weights:
            order = self._order_checksum % (1 << 14)  # small, so that the sums are exact
            self._order_checksum = 0
            coalesced.add(lambda: [order, order**2], check)

    def release_all(self) -> None:
        """Free what a pass has left gathered."""
        self._forward_calls, self._backward_calls, self._in_backward_operation = [], [], set()
        self._release(self._weights)

    # Around a module's call

    def _before_call(self, module: nn.Module, args: Any) -> None:
        keys = self._sharded_ids(module.parameters(recurse=False)) if self._is_active() else []
        self._forward_calls.append(_Call(keys, next_node_number()))
        self._gather(keys)

    def _after_call(self, module: nn.Module, args: Any, output: Any) -> None:
        if not self._forward_calls:  # an earlier hook has raised
            return
        call = self._forward_calls.pop()
        for tensor in flat_tensors(output):
            if tensor.requires_grad and tensor.grad_fn:
                tensor.register_hook(partial(self._before_backward, call, next_node_number()))
        self._release(call.keys)

    def _before_backward(self, call: _Call, end_node: int, gradient: Tensor) -> None:
        """Gather a call's weights, and free those of calls that began after it ended.

        Autograd runs later nodes first, so it is done with those.
        """
        done = [each for each in self._backward_calls if each.first_node >= end_node]
        self._backward_calls = [each for each in self._backward_calls if each not in done] + [call]
        self._release(key for each in done for key in each.keys)
        self._gather(call.keys)

    # Around an operation

    def pre_forward(self, parameters: Iterable[Tensor]) -> None:
        self._gather(self._sharded_ids(parameters))

    def post_forward(self, parameters: Iterable[Tensor]) -> None:
        self._release(self._sharded_ids(parameters))

    def pre_backward(self, parameters: list[Tensor]) -> None:
        self._in_backward_operation.update(self._sharded_ids(parameters))
        self.pre_forward(parameters)

    def post_backward(self, parameters: list[Tensor]) -> None:
        self._in_backward_operation.difference_update(self._sharded_ids(parameters))
        self.post_forward(parameters)

    def rewrite_op(self, operation: Any) -> Any:
        return operation

    def _sharded_ids(self, parameters: Iterable[Tensor]) -> list[int]:
        return [id(parameter) for parameter in parameters if id(parameter) in self._weights]

    def _gather(self, keys: Iterable[int]) -> None:
        for name, shard, gathered in map(self._weights.__getitem__, keys):
            if is_freed(gathered):
                gathered.untyped_storage().resize_(gathered.nbytes)
                all_gather_into(gathered, shard)
                self._order_checksum = zlib.crc32(name.encode(), self._order_checksum)

    def _release(self, keys: Iterable[int]) -> None:
        calls = (*self._forward_calls, *self._backward_calls)
        in_use = self._in_backward_operation.union(*(call.keys for call in calls))
        for key in set(keys) - in_use:
            self._weights[key].gathered.untyped_storage().resize_(0)
