"""Which part of each parameter a rank holds under FSDP."""

import math
from typing import Any

from torch import Tensor

from launcher.distributed.shard import Shard, padded_slice
from launcher.distributed.torch_internals import local_part, outside_tracing
from launcher.strategies.base import Setup
from launcher.strategies.tensor_parallel.group import Splitting, notice_dropout
from launcher.strategies.tensor_parallel.plan import layout_of


class Placement:
    """The ranks form `copies` of the model. Each is sharded in `parts`, which are groups of
    `width` ranks that split the blocks. FSDP cannot shard a scalar, so every rank holds those.
    """

    def __init__(self, job: Setup, copies: int, width: int, plan: dict[str, str] | None) -> None:
        from torch.distributed.device_mesh import init_device_mesh

        data, device = job.world.data, job.world.device
        self.copies, self.parts = copies, data.size // copies
        self.copy, self.part = divmod(data.rank, self.parts)
        self.scalars = {name: p for name, p in job.parameters.items() if p.ndim == 0}

        sizes = {"replicate": copies, "shard": self.parts, "tensor": width}
        names = tuple(name for name, size in sizes.items() if size > 1 or name == "shard")
        with outside_tracing():
            mesh = init_device_mesh(
                device.type, tuple(map(sizes.__getitem__, names)), mesh_dim_names=names
            )
            self.mesh: Any = mesh if width == 1 else mesh[names[:-1]]  # the one that FSDP gets
            tensor_mesh = None if width == 1 else mesh["tensor"]
        self.splitting: Splitting | None = None
        if width > 1:
            model = job.objective.get_submodule("model")
            layout = layout_of(model, job.blocks, plan, width)
            notice_dropout(model, layout.layers)
            self.splitting = Splitting(layout, tensor_mesh, device)

    def is_repeated(self, name: str) -> bool:
        """Whether another rank of this copy has the master of what this one holds."""
        in_group = self.splitting is not None and self.splitting.is_copy(name)
        return in_group or (name in self.scalars and self.part > 0)

    def held(self, name: str, parameter: Tensor, stepped_as: Tensor | None) -> Shard:
        """What this rank has of a parameter, as a master or not."""
        storage = local_part(parameter)
        if name in self.scalars:
            return Shard(name, 0, 1, storage, 0, stepped_as)
        if self.splitting and self.splitting.is_split(name):
            start, size, order = self.splitting.slice_of(
                name, parameter.shape, self.part, self.parts
            )
            return Shard(name, start, size, storage, 0, stepped_as, order)
        length = -(-len(parameter) // self.parts) * math.prod(parameter.shape[1:])
        start, size = padded_slice(parameter.numel(), length, self.part)
        return Shard(name, start, size, storage, 0, stepped_as)
