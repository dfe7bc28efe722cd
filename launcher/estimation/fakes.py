"""Stand-ins for the other ranks and for untraceable engines, so that one process can estimate."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import TypeVar
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from launcher.distributed.torch_internals.tracing import init_fake_process_group
from launcher.distributed.world import World
from launcher.strategies import Setup, Strategy

T = TypeVar("T")


class FakeWorld(World):
    """Rank 0 of a world with no other processes. Collectives act as if all ranks sent the same."""

    @property
    def processes(self) -> World:
        return World(0, 1, self.device)

    def with_data_groups(self, groups: list[list[int]]) -> World:
        return replace(self, _data=FakeWorld(0, len(groups[0]), self.device))

    def sum(self, tensor: Tensor, group: dist.ProcessGroup | None = None) -> Tensor:
        return tensor.mul_(self.size)

    def union(self, tensor: Tensor) -> Tensor:
        return tensor

    def gather_numbers(self, numbers: Sequence[float]) -> list[Sequence[float]]:
        return [numbers] * self.size

    def gather(self, value: T) -> list[T]:
        return [value] * self.size

    def broadcast(self, value: T, source: int = 0) -> T:
        return value

    def overwrite(self, tensors: Sequence[Tensor], source: int = 0) -> None:
        pass


@contextmanager
def fake_world(ranks: int) -> Iterator[World]:
    init_fake_process_group(0, ranks)
    try:
        with patch.dict(os.environ, RANK="0", WORLD_SIZE=str(ranks)):  # which a recipe may read
            yield FakeWorld(0, ranks, torch.device("cpu"))
    finally:
        dist.destroy_process_group()


class UnshardedStrategy(Strategy):
    """Stands in for a strategy that cannot be traced: the full model, in that strategy's dtype.

    With `has_buckets` it models DDP's gradient buckets. They are allocated up front, and a step's
    last backward pass moves each gradient into its bucket.
    """

    def __init__(self, real: Strategy, has_buckets: bool) -> None:
        super().__init__(real.hardware, real.precision)
        self._dtype, self._has_buckets = real.working_dtype, has_buckets
        self._shards_frozen_models = real.shards_frozen_models
        self._buckets: dict[Tensor, Tensor] = {}
        self._is_last = False

    @property
    def working_dtype(self) -> torch.dtype:
        return self._dtype

    @property
    def shards_frozen_models(self) -> bool:
        return self._shards_frozen_models

    def wrap(self, job: Setup) -> tuple[nn.Module, Optimizer]:
        for parameter in job.parameters.values() if self._has_buckets else ():
            if parameter.requires_grad:
                self._buckets[parameter] = torch.empty_like(parameter)
                parameter.register_post_accumulate_grad_hook(self._move_to_bucket)
        return super().wrap(job)

    def backward(self, loss: Tensor, last: bool) -> None:
        self._is_last = last
        loss.backward()

    def _move_to_bucket(self, parameter: Tensor) -> None:
        if self._is_last:
            parameter.grad = self._buckets[parameter]
