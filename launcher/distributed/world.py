"""The ranks of a run, and the few messages that the launcher itself passes between them."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor

T = TypeVar("T")
# torch 2.13 has renamed it, and warns of the old name.
_gather_into = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor


@dataclass(frozen=True)
class World:
    """All the ranks of a run, or some of them. With one rank, no method needs a process group."""

    rank: int
    size: int
    device: torch.device
    group: "dist.ProcessGroup | None" = None  # None stands for all ranks
    _data: "World | None" = field(default=None, repr=False)

    @property
    def data(self) -> "World":
        """The data axis: the ranks among which this rank's batches are split. By default, all."""
        return self._data or self

    @cached_property
    def members(self) -> Sequence[int]:
        """The ranks' numbers in the whole run."""
        return dist.get_process_group_ranks(self.group) if self.group else range(self.size)

    def with_data_groups(self, groups: list[list[int]]) -> "World":
        """This world, with each of `groups` splitting the same batch. All ranks must call it."""
        group, _ = dist.new_subgroups_by_enumeration(groups)
        axis = World(dist.get_rank(group), dist.get_world_size(group), self.device, group)
        return replace(self, _data=axis)

    def barrier(self) -> None:
        # Reading the sum makes the host wait too, on every backend.
        self.sum(torch.zeros(1, device=self.device)).item()

    def sum(self, tensor: Tensor, group: dist.ProcessGroup | None = None) -> Tensor:
        if self.size > 1:
            tensor = tensor.to(self.device)
            dist.all_reduce(tensor, group=group or self.group)
        return tensor

    def all(self, condition: bool) -> bool:
        """Whether it holds on every rank."""
        return not self.sum(torch.tensor([float(not condition)])).item()

    def union(self, tensor: Tensor) -> Tensor:
        """Join contiguous tensors that are zero wherever another rank's is not. It is exact."""
        return self.sum(tensor.view(-1).view(torch.uint8)).view(tensor.dtype).view(tensor.shape)

    def all_to_all(self, tensor: Tensor, sent: list[int], received: list[int]) -> Tensor:
        """Send each rank a stretch of a flat tensor. The lists have the stretches' lengths."""
        if self.size == 1:
            return tensor
        result = tensor.new_empty(sum(received))
        dist.all_to_all_single(result, tensor, received, sent, self.group)
        return result

    def as_message(self, numbers: Sequence[float]) -> Tensor:
        """Numbers to be summed, as exactly as the device can. Making them does not wait for it."""
        dtype = torch.float32 if self.device.type == "hpu" else torch.float64
        return torch.tensor(numbers, dtype=dtype).to(self.device, non_blocking=True)

    def gather_numbers(self, numbers: Sequence[float]) -> list[Sequence[float]]:
        """Every rank's numbers, rounded to fp32, in one message."""
        return [numbers] if self.size == 1 else self.gather_table(numbers).tolist()

    def gather_table(self, numbers: Sequence[float]) -> NDArray[np.float32]:
        """The same with a row for each rank, which is quicker to go through where they are many."""
        if self.size == 1:
            return np.array([numbers], np.float32)
        with _own_stream(self.device):
            mine = torch.tensor(numbers, dtype=torch.float32, device=self.device)
            table = mine.new_empty(self.size * len(numbers))
            _gather_into(table, mine, self.group)
            return table.cpu().numpy().reshape(self.size, -1)

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, self.group)
        return values

    def collect(self, value: T) -> list[T]:
        """Every rank's value on rank 0, and only its own on any other."""
        if self.size == 1:
            return [value]
        values: list[Any] | None = None if self.rank else [None] * self.size
        dist.gather_object(value, values, self.members[0], self.group)
        return values or [value]

    def broadcast(self, value: T, source: int = 0) -> T:
        if self.size == 1:
            return value
        box = [value]
        dist.broadcast_object_list(box, self.members[source], self.group, device=self.device)
        return box[0]

    def overwrite(self, tensors: Sequence[Tensor], source: int = 0) -> None:
        """Give `tensors` the values that they have on rank `source`, in one message."""
        if self.size == 1 or not tensors:
            return
        pieces = [t.detach().to(self.device).reshape(-1).view(torch.uint8) for t in tensors]
        message = torch.cat(pieces)
        dist.broadcast(message, self.members[source], self.group)
        if self.rank != source:
            for tensor, piece in zip(tensors, message.split(list(map(len, pieces))), strict=True):
                # Cloning aligns the bytes for their dtype.
                tensor.detach().copy_(piece.clone().view(tensor.dtype).view(tensor.shape))


def _own_stream(device: torch.device) -> AbstractContextManager[Any]:
    """On the usual stream, a message would make the host wait for all that the GPU has queued."""
    return torch.cuda.stream(_message_stream(device)) if device.type == "cuda" else nullcontext()


@cache
def _message_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
