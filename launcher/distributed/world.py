"""`World`: the ranks of a run, and the collectives that the launcher and its plugins use."""

import hashlib
import pickle
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor

from launcher.base.nested import map_tensors
from launcher.distributed.place import Place
from launcher.distributed.torch_internals.collectives import all_gather_into

T = TypeVar("T")
_CPU = torch.device("cpu")


@dataclass(frozen=True)
class World:
    """All the ranks of a run, or a subgroup of them. A strategy has one as `self.world`.

    Every method is a collective: all ranks of this world must call it, in the same order. The
    properties are local. With one rank, only `with_data_groups` needs a process group. Tensors
    travel over the device's backend, and Python values over gloo.
    """

    rank: int
    """This process's rank within this world."""
    size: int
    """The number of ranks in this world."""
    device: torch.device
    """This rank's device."""
    group: "dist.ProcessGroup | None" = None
    """The process group. None stands for the default one, of all ranks."""
    # What `data` and `host` return, where that is not this world itself.
    _data: "World | None" = field(default=None, repr=False)
    _host: "World | None" = field(default=None, repr=False)

    @classmethod
    def of(cls, place: Place, device: torch.device) -> "World":
        """All the ranks of a run. Each must call this once it has joined the process group."""
        world = cls(place.rank, place.size, device)
        if place.size == 1 or dist.get_backend() == "gloo":
            return world
        return replace(
            world, _host=cls(place.rank, place.size, _CPU, dist.new_group(backend="gloo"))
        )

    @property
    def host(self) -> "World":
        """The same ranks, connected by gloo, for values that begin and end on the host.

        Through NCCL, such a message would make the host wait for all that the GPU has queued.
        """
        return self._host or self

    @property
    def data(self) -> "World":
        """The data axis: the ranks among which this rank's batches are split. By default, all."""
        return self._data or self

    @cached_property
    def members(self) -> Sequence[int]:
        """The global rank of each of this world's ranks."""
        return dist.get_process_group_ranks(self.group) if self.group else range(self.size)

    @property
    def processes(self) -> "World":
        """The ranks that really run, and so can share work. Under `estimate`, there is only one."""
        return self

    def with_data_groups(self, groups: list[list[int]]) -> "World":
        """A copy of this world whose `data` is the one of `groups` that has this rank.

        Each group lists ranks that split the global batch among them, so different groups get the
        same samples. `Strategy.arrange` calls it, with the same groups on all ranks.
        """
        backend = dist.get_backend(self.group)
        group, _ = dist.new_subgroups_by_enumeration(groups, backend=backend)
        host = self._host and self._host.with_data_groups(groups).data
        axis = World(
            dist.get_rank(group), dist.get_world_size(group), self.device, group, None, host
        )
        return replace(self, _data=axis)

    def barrier(self) -> None:
        """Block the host until all ranks have called it."""
        # Reading the sum makes the host wait too, on every backend.
        self.sum(torch.zeros(1, device=self.device)).item()

    def sum(self, tensor: Tensor, group: dist.ProcessGroup | None = None) -> Tensor:
        """All-reduce a tensor and return the sum. That is in place if it is on `device` already.

        `group` narrows the sum to a subgroup, and then only its ranks call this.
        """
        if self.size > 1:
            tensor = tensor.to(self.device)
            dist.all_reduce(tensor, group=group or self.group)
        return tensor

    def sum_numbers(self, numbers: Sequence[float]) -> list[float]:
        """All-reduce Python numbers in fp64, without waiting for the device."""
        return self.host.sum(torch.tensor(numbers, dtype=torch.float64)).tolist()

    def all(self, condition: bool) -> bool:
        """Whether `condition` is true on every rank."""
        return not self.sum_numbers([not condition])[0]

    def union(self, tensor: Tensor) -> Tensor:
        """Merge the ranks' contiguous tensors, of which at most one is nonzero at each element.

        It all-reduces their bytes, so the result is exact in any dtype. It may overwrite `tensor`.
        """
        return _from_bytes(self.sum(_as_bytes(tensor)), like=tensor)

    def all_to_all(self, tensor: Tensor, sent: list[int], received: list[int]) -> Tensor:
        """Send `sent[r]` elements of a flat tensor to each rank r, and get `received[r]` back."""
        if self.size == 1:
            return tensor
        result = tensor.new_empty(sum(received))
        dist.all_to_all_single(result, tensor, received, sent, self.group)
        return result

    def exchange(self, values: Sequence[T]) -> list[T]:
        """Send the picklable `values[r]` to each rank r, and return what each rank has sent."""
        host, parts, ones = self.host, list(map(_pickled, values)), [1] * self.size
        sent = list(map(len, parts))
        sizes = host.all_to_all(torch.tensor(sent, device=host.device), ones, ones).tolist()
        data = torch.frombuffer(bytearray().join(parts), dtype=torch.uint8).to(host.device)
        received = host.all_to_all(data, sent, sizes).cpu().split(sizes)
        return [pickle.loads(part.numpy().tobytes()) for part in received]

    def gather_numbers(self, numbers: Sequence[float]) -> list[Sequence[float]]:
        """All-gather equally many numbers from each rank, rounded to fp32, without pickling."""
        return [numbers] if self.size == 1 else self.gather_table(numbers).tolist()

    def gather_table(self, numbers: Sequence[float]) -> NDArray[np.float32]:
        """`gather_numbers` as an array with a row for each rank, which is faster for many ranks."""
        if self.size == 1:
            return np.array([numbers], np.float32)
        local = torch.tensor(numbers, dtype=torch.float32, device=self.host.device)
        table = local.new_empty(self.size * len(numbers))
        all_gather_into(table, local, self.host.group)
        return table.cpu().numpy().reshape(self.size, -1)

    def gather(self, value: T) -> list[T]:
        """All-gather a picklable value: every rank gets the list of all ranks' values."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, self.host.group)
        return values

    def collect(self, value: T) -> list[T]:
        """Gather a picklable value to rank 0. Any other rank gets a list of only its own."""
        if self.size == 1:
            return [value]
        values: list[Any] | None = None if self.rank else [None] * self.size
        dist.gather_object(value, values, self.members[0], self.host.group)
        return values or [value]

    def collect_distinct(self, value: T) -> list[tuple[T, list[int]]]:
        """Like `collect`, for a large value that many ranks share: one copy of each is sent.

        Rank 0 gets each distinct value with the ranks that have it. Any other gets only its own.
        """
        if self.size == 1:
            return [(value, [0])]
        holders = defaultdict(list)
        for rank, digest in enumerate(self.collect(hashlib.sha256(pickle.dumps(value)).digest())):
            holders[digest].append(rank)
        senders = self.broadcast({ranks[0] for ranks in holders.values()})
        sent: list[Any] = self.collect(value if self.rank in senders else None)
        if self.rank:
            return [(value, [self.rank])]
        return [(sent[ranks[0]], ranks) for ranks in holders.values()]

    def broadcast(self, value: T, source: int = 0) -> T:
        """Return rank `source`'s picklable value on every rank."""
        if self.size == 1:
            return value
        box = [value]
        dist.broadcast_object_list(box, self.members[source], self.host.group, self.host.device)
        return box[0]

    def overwrite(self, tensors: Sequence[Tensor], source: int = 0) -> None:
        """Broadcast `tensors` in place from rank `source`, in one collective."""
        if self.size == 1 or not tensors:
            return
        pieces = [_as_bytes(tensor.detach()).to(self.device) for tensor in tensors]
        if len(pieces) == 1:  # which may be a large weight, so no more copies are made
            dist.broadcast(pieces[0], self.members[source], self.group)
            if self.rank != source:
                tensors[0].detach().copy_(_from_bytes(pieces[0], like=tensors[0]))
            return
        message = torch.cat(pieces)
        dist.broadcast(message, self.members[source], self.group)
        if self.rank != source:
            for tensor, piece in zip(tensors, message.split(list(map(len, pieces))), strict=True):
                # Cloning aligns the bytes for their dtype.
                tensor.detach().copy_(_from_bytes(piece.clone(), like=tensor))


def _pickled(value: Any) -> bytes:
    """Tensors are cloned, since pickling a view would store its whole base."""
    return pickle.dumps(map_tensors(Tensor.clone, value))


def _as_bytes(tensor: Tensor) -> Tensor:
    return _with_true_layout(tensor, tensor.dtype).reshape(-1).view(torch.uint8)


def _from_bytes(data: Tensor, like: Tensor) -> Tensor:
    return _with_true_layout(data, like.dtype).view(like.dtype).view(like.shape)


def _with_true_layout(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """A Gaudi may hold 64-bit types in 32 bits, so their bytes are viewed on the host."""
    return tensor.cpu() if tensor.device.type == "hpu" and dtype.itemsize == 8 else tensor
