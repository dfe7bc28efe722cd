"""The `FSDP` strategy's device mesh, and the slice of each parameter that a rank holds in it."""

import math
from typing import Any

from torch import Tensor

from launcher.distributed.shard import Shard, padded_slice
from launcher.distributed.torch_internals.tensors import local_part
from launcher.distributed.torch_internals.tracing import outside_tracing
from launcher.strategies.base import Setup
from launcher.strategies.tensor_parallel.group import TensorParallelGroup, notice_dropout
from launcher.strategies.tensor_parallel.plan import resolve_plan


class Placement:
    """This rank's position in a mesh of (replicate, shard, tensor) dimensions.

    There are `replicas` copies of the model. Each is sharded over `shard_ranks` tensor-parallel
    groups of `tp_size` ranks. FSDP cannot shard a scalar, so every rank holds those.
    """

    def __init__(
        self, job: Setup, replicas: int, tp_size: int, plan: dict[str, str] | None
    ) -> None:
        from torch.distributed.device_mesh import init_device_mesh

        data, device = job.world.data, job.world.device
        self.replicas, self.shard_ranks = replicas, data.size // replicas
        self.replica, self.shard_rank = divmod(data.rank, self.shard_ranks)
        self.scalars = {name: p for name, p in job.parameters.items() if p.ndim == 0}

        sizes = {"replicate": replicas, "shard": self.shard_ranks, "tensor": tp_size}
        names = tuple(name for name, size in sizes.items() if size > 1 or name == "shard")
        with outside_tracing():
            mesh = init_device_mesh(
                device.type, tuple(map(sizes.__getitem__, names)), mesh_dim_names=names
            )
            self.mesh: Any = mesh if tp_size == 1 else mesh[names[:-1]]  # the one that FSDP gets
            tensor_mesh = None if tp_size == 1 else mesh["tensor"]
        self.tp_group: TensorParallelGroup | None = None
        if tp_size > 1:
            model = job.objective.get_submodule("model")
            resolved = resolve_plan(model, job.blocks, plan, tp_size)
            notice_dropout(model, resolved.layers)
            self.tp_group = TensorParallelGroup(resolved, tensor_mesh, device)

    def is_duplicate(self, name: str) -> bool:
        """Whether this rank's slice only repeats a master on another rank of the same replica."""
        in_group = self.tp_group is not None and self.tp_group.is_duplicate(name)
        return in_group or (name in self.scalars and self.shard_rank > 0)

    def local_shard(self, name: str, parameter: Tensor, stepped_as: Tensor | None) -> Shard:
        """This rank's slice of a parameter, whether it is the master or a duplicate."""
        storage = local_part(parameter)
        if name in self.scalars:
            return Shard(name, 0, 1, storage, 0, stepped_as)
        if self.tp_group and self.tp_group.is_split(name):
            start, size, order = self.tp_group.slice_of(
                name, parameter.shape, self.shard_rank, self.shard_ranks
            )
            return Shard(name, start, size, storage, 0, stepped_as, order)
        length = -(-len(parameter) // self.shard_ranks) * math.prod(parameter.shape[1:])
        start, size = padded_slice(parameter.numel(), length, self.shard_rank)
        return Shard(name, start, size, storage, 0, stepped_as)
