"""FSDP2: weights, gradients and optimizer state are all sharded, block by block."""

import math
from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from launcher.base.errors import Unsupported
from launcher.base.libraries import require
from launcher.base.nested import map_tensors
from launcher.base.notices import notice
from launcher.distributed.shard import Shard, padded_slice
from launcher.distributed.torch_internals import is_view, local_part
from launcher.precision import Precision
from launcher.runs.plan import Plan
from launcher.strategies.base import Clip, Setup
from launcher.strategies.capabilities import ZERO_STAGES, Capabilities
from launcher.strategies.engine import ENGINE_DEVICES, EnginePrecision, EngineStrategy
from launcher.strategies.gradients import sum_of_squares

DType = Literal["float32", "float16", "bfloat16"]


class FSDPPrecision(EnginePrecision):
    """`param_dtype` is that of the gathered weights, by default the one computed in."""

    def __init__(
        self,
        precision: Precision,
        param_dtype: DType | None = None,
        reduce_dtype: DType = "float32",
        buffer_dtype: DType | None = None,
    ) -> None:
        super().__init__(precision)
        self.param_dtype = getattr(torch, param_dtype) if param_dtype else precision.compute_dtype
        self.reduce_dtype = getattr(torch, reduce_dtype)
        self.buffer_dtype = getattr(torch, buffer_dtype) if buffer_dtype else None

    def check(self, plan: Plan) -> None:
        key = "strategy.precision_plugin"
        for name in ("param_dtype", "buffer_dtype"):
            if getattr(self, name) not in (None, torch.float32, self.precision.compute_dtype):
                raise Unsupported(
                    f"{key}.{name} is {getattr(self, name)}, but {plan.choice('precision')} "
                    f"computes in {self.precision.compute_dtype}.\n"
                    f"Choose the dtype with precision=, and use {key}.{name}=null."
                )
        for name in ("reduce_dtype", "buffer_dtype"):
            if getattr(self, name) not in (None, torch.float32):
                notice(f"{key}.{name} rounds values that other strategies keep in fp32.")

    def policy(self) -> Any:
        from torch.distributed.fsdp import MixedPrecisionPolicy

        return MixedPrecisionPolicy(self.param_dtype, self.reduce_dtype, cast_forward_inputs=False)

    def convert_buffer(self, buffer: Tensor) -> Tensor:
        cast = self.buffer_dtype and buffer.is_floating_point()
        return buffer.to(self.buffer_dtype) if cast else buffer


class FSDP(EngineStrategy):
    """With `hybrid`, each node holds a whole sharded copy, and only gradients cross nodes."""

    compiles_blocks = True
    engine_precision: FSDPPrecision

    def __init__(
        self,
        offload: bool = False,
        hybrid: bool = False,
        reshard_after_forward: bool = True,
        **plugins: Any,
    ) -> None:
        super().__init__(**plugins)
        self.offload = offload
        self.hybrid = hybrid
        self.reshard_after_forward = reshard_after_forward

    @property
    def capabilities(self) -> Capabilities:
        return Capabilities(ZERO_STAGES[3], ENGINE_DEVICES)

    def check(self, plan: Plan) -> None:
        require(plan.choice("strategy"), "torch", ">=2.13", Unsupported)
        super().check(plan)
        if self.hybrid and plan.nodes == 1:
            notice("strategy.hybrid does not apply to one node.")

    def wrap(self, job: Setup) -> tuple[nn.Module, Optimizer]:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy, fully_shard

        self._copies = job.plan.nodes if self.hybrid else 1
        self._parts = job.world.size // self._copies
        shape = (self._copies, self._parts) if self._copies > 1 else (self._parts,)
        names = ("replicate", "shard")[-len(shape) :]
        mesh = init_device_mesh(self.hardware.device_type, shape, mesh_dim_names=names)
        self._shard_group = mesh.get_group("shard")
        shard = partial(
            fully_shard,
            mesh=mesh,
            mp_policy=self.engine_precision.policy(),
            offload_policy=(
                CPUOffloadPolicy(self.hardware.pins_memory) if self.offload else OffloadPolicy()
            ),
        )

        # FSDP swaps parameter objects in and out, so they are found again by module and key.
        name_of = {id(parameter): name for name, parameter in job.parameters.items()}
        self._slots = {
            name_of[id(parameter)]: (module, key)
            for module in job.objective.modules()
            for key, parameter in module.named_parameters(recurse=False)
        }
        self._scalars = {name: p for name, p in job.parameters.items() if p.ndim == 0}
        for scalar in self._scalars.values():
            scalar.data = scalar.data.to(job.world.device)

        self._units: list[Any] = [*_separable(job.blocks, job.objective), job.objective]
        claimed = set(self._scalars)
        for unit in self._units:
            own = {name_of.get(id(parameter)) for parameter in unit.parameters()} - claimed
            claimed |= own  # type: ignore[arg-type]
            unit.register_forward_hook(_copy_views)
            is_block = unit is not job.objective
            shard(
                unit,
                reshard_after_forward=self.reshard_after_forward and is_block,
                ignored_params=set(self._scalars.values()),  # FSDP cannot shard them
            )
            self._watch_gathered(unit, [name for name in self._trainable if name in own])

        self.parameters = {name: getattr(*self._slots[name]) for name in job.parameters}
        # The optimizer steps plain aliases of the shards, which spares DTensor's dispatch.
        self._masters = {
            name: nn.Parameter(local_part(self.parameters[name])) for name in self._trainable
        }
        return job.objective, job.make_optimizer(self._masters)

    def _watch_gathered(self, unit: nn.Module, names: list[str]) -> None:
        """Note the gathered parameters, which are the ones that autograd sees."""

        def note(module: nn.Module, args: Any) -> None:
            self._trainable.update({name: getattr(*self._slots[name]) for name in names})

        unit.register_forward_pre_hook(torch.compiler.disable(note))

    def place_buffer(self, buffer: Tensor) -> Tensor:
        return super().place_buffer(self.engine_precision.convert_buffer(buffer))

    def backward(self, loss: Tensor, last: bool) -> None:
        # Every micro-batch reduces: holding back would keep whole gradients on each rank.
        self.require_gradients(loss)
        loss.backward()

    def step(self, clip: Clip) -> float:
        for name, master in self._masters.items():
            parameter = self.parameters[name]
            assert parameter.grad is not None
            if name in self._scalars:
                parameter.grad = self.world.sum(parameter.grad).div_(self.world.size)
            master.data = local_part(parameter)  # FSDP may move a shard as it starts
            master.grad, parameter.grad = local_part(parameter.grad), None
        return super().step(clip)

    def grad_norm(self) -> float:
        device = self.world.device
        grads = {name: m.grad for name, m in self._masters.items() if m.grad is not None}
        scalars = [grads.pop(name) for name in self._scalars if name in grads]
        squares = self.world.sum(sum_of_squares(list(grads.values()), device), self._shard_group)
        return math.sqrt((squares + sum_of_squares(scalars, device)).item())

    def settle(self) -> None:
        for unit in self._units:  # a forward pass with no backward leaves weights gathered
            unit.reshard()

    def shards(self) -> list[Shard]:
        part = self.world.rank % self._parts
        shards = []
        for name, parameter in self.parameters.items():
            if name in self._scalars:  # each rank holds it, so the last one's is a working copy
                start, size = 0, int(part == 0)
            else:
                rows = -(-len(parameter) // self._parts)
                length = rows * math.prod(parameter.shape[1:])
                start, size = padded_slice(parameter.numel(), length, part)
            shards.append(
                Shard(name, start, size, local_part(parameter), 0, self._masters.get(name))
            )
        return shards

    def working_shards(self) -> list[Shard]:
        return [
            Shard(name, 0, 1, scalar, 0, self._masters.get(name))
            for name, scalar in self._scalars.items()
        ]

    def replica(self) -> tuple[int, int]:
        return self.world.rank // self._parts, self._copies


def _separable(blocks: Sequence[nn.Module], root: nn.Module) -> list[nn.Module]:
    """The blocks that share no parameter with the rest of the model. The others join the root."""

    def uses(module: nn.Module) -> Counter[int]:
        return Counter(id(p) for m in module.modules() for p in m.parameters(recurse=False))

    everywhere = uses(root)
    return [b for b in blocks if all(everywhere[key] == n for key, n in uses(b).items())]


def _copy_views(module: nn.Module, args: Any, output: Any) -> Any:
    """An in-place operation on a view drops the hook that FSDP gathers weights by in backward."""
    return map_tensors(lambda t: t.clone() if t.requires_grad and is_view(t) else t, output)
