"""Split a model's linear layers across a tensor-parallel group, for the `FSDP` strategy."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from launcher.base.notices import notice
from launcher.distributed.shard import Order, padded_slice
from launcher.distributed.world import World
from launcher.strategies.tensor_parallel.backward_check import check_backward
from launcher.strategies.tensor_parallel.plan import ParallelPlan, Style


class TensorParallelGroup:
    """Applies a `ParallelPlan` on `mesh`: the ranks that split each layer and get the same samples.

    A split parameter is a DTensor, whose rows FSDP then shards across the groups. Any other is
    replicated within the group: each of its ranks trains the same FSDP shard of it.
    """

    def __init__(self, plan: ParallelPlan, mesh: Any, device: torch.device) -> None:
        self.plan, self.mesh = plan, mesh
        self.group = World(mesh.get_local_rank(), mesh.size(), device, mesh.get_group())
        self._unsplit = dict(plan.layers.values())
        self._styles = {
            f"{path}.{key}": style
            for path, (layer, style) in plan.layers.items()
            for key, _ in layer.named_parameters()
            if key == "weight" or (key == "bias" and style.kind == "colwise")
        }
        self._step = 1
        self._losses: list[Tensor] = []
        self._divide_attributes(self.group.size)

    def parallelize(self, unit: nn.Module) -> None:
        """Split a unit's layers just before FSDP shards it, so a device holds one at a time."""
        from torch.distributed.tensor import Replicate
        from torch.distributed.tensor.parallel import (
            ColwiseParallel,
            RowwiseParallel,
            parallelize_module,
        )

        for layer in [module for module in unit.modules() if module in self._unsplit]:
            style = self._unsplit.pop(layer)
            whole = Replicate() if style.has_replicated_io else None
            how = (
                ColwiseParallel(output_layouts=whole)
                if style.kind == "colwise"
                else RowwiseParallel(input_layouts=whole)
            )
            requires_grad = {key: p.requires_grad for key, p in layer.named_parameters()}
            # Nothing is sent, since the values are written afterwards, through the shards.
            parallelize_module(layer, self.mesh, how, src_data_rank=None)
            for key, parameter in layer.named_parameters():
                parameter.requires_grad = requires_grad[key]

    def _divide_attributes(self, divisor: int) -> None:
        for module, key, count in self.plan.divided.values():
            setattr(module, key, count // divisor)

    @contextmanager
    def undivided_attributes(self) -> Iterator[None]:
        """Temporarily give attributes such as `num_heads` their original values."""
        self._divide_attributes(1)
        try:
            yield
        finally:
            self._divide_attributes(self.group.size)

    def is_split(self, name: str) -> bool:
        return name in self._styles

    def is_duplicate(self, name: str) -> bool:
        """Whether this rank only holds a copy of a parameter that the group's rank 0 has too."""
        return self.group.rank > 0 and not self.is_split(name)

    def slice_of(
        self, name: str, shape: torch.Size, part: int, parts: int
    ) -> tuple[int, int, Order | None]:
        """Start, size and order of a split parameter's shard, if FSDP gives `part` of `parts`."""
        style, ranks = self._styles[name], self.group.size
        is_by_rows = style.kind == "colwise"  # a weight has a row for each output
        rows, numel = shape[0] // (ranks if is_by_rows else 1), shape.numel() // ranks
        start, size = padded_slice(numel, -(-rows // parts) * (numel // rows), part)
        order = Order(style.fused if is_by_rows else rows, ranks)
        return self.group.rank * numel + start, size, order if order.rows > 1 else None

    def record_loss(self, loss: Tensor) -> None:
        if self._checks_this_step:
            self._losses.append(loss.detach())

    def finish_gradients(self, gradients: Mapping[str, Tensor], world: World) -> None:
        """Check the local gradient shards, and all-reduce those that the plan marks for it.

        All ranks must call it in each step, before the norm is taken.
        """
        if self._checks_this_step:
            whole = {name: each for name, each in gradients.items() if not self.is_split(name)}
            check_backward(self.group, world, self._losses, whole, self.plan.all_reduced)
        self._step, self._losses = self._step + 1, []
        for name in sorted(self.plan.all_reduced & gradients.keys()):
            gradients[name].copy_(self.group.sum(gradients[name].clone()))

    @property
    def _checks_this_step(self) -> bool:
        return self._step & (self._step - 1) == 0  # steps 1, 2, 4, 8, ...


def notice_dropout(model: nn.Module, layers: Mapping[str, tuple[nn.Linear, Style]]) -> None:
    """Warn of dropout between split layers, where the masks differ from an unsplit run's."""
    owners = {path.removesuffix(".base_layer").rpartition(".")[0] for path in layers}
    modules = {inner for owner in owners for inner in model.get_submodule(owner).modules()}
    rates = [module.p for module in modules if isinstance(module, nn.Dropout)]
    rates += [v for m in modules for k, v in vars(m).items() if "dropout" in k and type(v) is float]
    if any(rates):
        notice(
            "dropout between a colwise and a rowwise layer, such as attention's, draws the same "
            "mask on each rank that splits the block, and so other masks than in a whole one."
        )
