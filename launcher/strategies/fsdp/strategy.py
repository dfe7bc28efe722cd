"""The `FSDP` strategy: applies `fully_shard` to each block, and steps the local shards."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from launcher.base.errors import Unsupported
from launcher.base.libraries import require
from launcher.base.nested import flat_tensors, map_tensors
from launcher.base.notices import notice
from launcher.distributed.shard import Shard
from launcher.distributed.torch_internals.modules import parameter_slots
from launcher.distributed.torch_internals.tensors import is_dtensor, is_freed, is_view, local_part
from launcher.distributed.world import World
from launcher.model.blocks import separable
from launcher.records.plan import Plan
from launcher.strategies.base import Clip, Setup
from launcher.strategies.capabilities import ZERO_STAGES, Capabilities
from launcher.strategies.engine import (
    ENGINE_DEVICES,
    SECOND_ORDER_NOTICE,
    EngineStrategy,
)
from launcher.strategies.fsdp.placement import Placement
from launcher.strategies.fsdp.precision import FSDPPrecision
from launcher.strategies.fsdp.stale_parameters import (
    StaleParameter,
    forward_gradient_hooks,
    has_hooks,
    substitution_error,
)
from launcher.strategies.gradients import sum_of_squares
from launcher.strategies.tensor_parallel.forward_check import check_forward
from launcher.strategies.tensor_parallel.group import TensorParallelGroup
from launcher.strategies.tensor_parallel.plan import check_styles
from launcher.strategies.unused_parameters import fill_missing_gradient
from launcher.values import Count


class FSDP(EngineStrategy):
    """Shards weights, gradients and optimizer state. A unit is a block, or the rest of the model.

    With `hybrid`, each node holds one sharded replica, and only gradients cross nodes. With
    `tensor_parallel`, that many neighbouring ranks split each block and get the same samples, and
    FSDP shards across those groups. With `offload`, the shards stay on the host.
    """

    compiles_blocks = True
    engine_precision: FSDPPrecision

    def __init__(
        self,
        offload: bool = False,
        hybrid: bool = False,
        reshard_after_forward: bool = True,
        tensor_parallel: Count = 1,
        tensor_plan: dict[str, str] | None = None,
        **plugins: Any,
    ) -> None:
        super().__init__(**plugins)
        self.offload = offload
        self.hybrid = hybrid
        self.reshard_after_forward = reshard_after_forward
        self.tensor_parallel = tensor_parallel
        self.tensor_plan = tensor_plan
        self._tp_group: TensorParallelGroup | None = None

    @property
    def capabilities(self) -> Capabilities:
        return Capabilities(ZERO_STAGES[3], ENGINE_DEVICES, splits_blocks=True)

    def check(self, plan: Plan) -> None:
        require(plan.choice("strategy"), "torch", ">=2.8", Unsupported)
        super().check(plan)
        if self.hybrid and plan.nodes == 1:
            notice("strategy.hybrid does not apply to one node.")
        check_styles(self.tensor_plan or {})
        if plan.devices % self.tensor_parallel:
            raise Unsupported(
                f"strategy.tensor_parallel={self.tensor_parallel} splits each block between so "
                f"many devices of one node, and hardware.devices={plan.devices} is no multiple of "
                f"that.\nUse hardware.devices={self.tensor_parallel}, or a multiple."
            )

    def arrange(self, world: World) -> World:
        if (tp_size := self.tensor_parallel) == 1:
            return world
        return world.with_data_groups([list(range(n, world.size, tp_size)) for n in range(tp_size)])

    def wrap(self, job: Setup) -> tuple[nn.Module, Optimizer]:
        from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy, fully_shard

        replicas = job.plan.nodes if self.hybrid else 1
        self._placement = Placement(job, replicas, self.tensor_parallel, self.tensor_plan)
        self._tp_group, self._scalars = self._placement.tp_group, self._placement.scalars
        shard = partial(
            fully_shard,
            mesh=self._placement.mesh,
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
        for scalar in self._scalars.values():
            scalar.data = scalar.data.to(job.world.device)

        self._units: list[Any] = [*separable(job.blocks, job.objective), job.objective]
        self._originals = dict(job.parameters)  # for the hooks that the recipe has put on them
        self._gathered: dict[str, Tensor] = {}
        self._hooks_forwarded: set[str] = set()
        self._frozen_on_entry: set[str] = set()
        self._is_in_forward = self._stays_gathered = False
        self._trainable_by_unit: dict[nn.Module, list[str]] = {}
        claimed = set(self._scalars)
        for unit in self._units:
            own = {name_of.get(id(parameter)) for parameter in unit.parameters()} - claimed
            claimed |= own  # type: ignore[arg-type]
            self._trainable_by_unit[unit] = [name for name in self._trainable if name in own]
            unit.register_forward_hook(torch.compiler.disable(self._after_call))
            if self._tp_group:
                self._tp_group.parallelize(unit)
            is_block = unit is not job.objective
            shard(
                unit,
                reshard_after_forward=self.reshard_after_forward and is_block,
                ignored_params=set(self._scalars.values()),  # FSDP cannot shard them
            )
            if self.hardware.backend == "gloo":  # its AVG is a plain sum in some torch versions
                unit.set_force_sum_reduction_for_comms(True)
            names = [name for name in job.parameters if name in own]
            self._watch_gathered(unit, names)
            for name in names:  # at once, since FSDP has moved them to the device whole
                StaleParameter.invalidate(name, job.parameters[name])

        self.parameters = {name: getattr(*self._slots[name]) for name in job.parameters}
        # The optimizer steps plain aliases of the shards, which spares DTensor's dispatch.
        self._masters = {
            name: nn.Parameter(local_part(self.parameters[name])) for name in self._trainable
        }
        return job.objective, job.make_optimizer(self._masters)

    def _watch_gathered(self, unit: Any, names: list[str]) -> None:
        """Keep track of the gathered parameters, which are the ones that autograd sees."""
        slots = {
            name: (parameter_slots(self._slots[name][0]), self._slots[name][1]) for name in names
        }

        def before_gathering(module: nn.Module, args: Any) -> None:
            for name, (table, key) in slots.items():
                current = table[key]
                if current is not self.parameters[name] and current is not self._gathered.get(name):
                    raise substitution_error(name)
            if torch.is_inference_mode_enabled():  # weights gathered in it could never be trained
                with torch.inference_mode(False), torch.no_grad():
                    unit.unshard()

        def after_gathering(module: nn.Module, args: Any) -> None:
            for name, (table, key) in slots.items():
                gathered = self._gathered[name] = table[key]
                if name in self._trainable:
                    self._trainable[name] = gathered
                    gathered.requires_grad = requires_grad = self.parameters[name].requires_grad
                    if requires_grad:
                        self._frozen_on_entry.discard(name)
                    else:
                        self._frozen_on_entry.add(name)
                    sources = (self._originals[name], self.parameters[name])
                    if requires_grad and name not in self._hooks_forwarded and has_hooks(sources):
                        self._hooks_forwarded.add(name)
                        forward_gradient_hooks(sources, gathered)

        unit.register_forward_pre_hook(torch.compiler.disable(before_gathering), prepend=True)
        unit.register_forward_pre_hook(torch.compiler.disable(after_gathering))

    def _after_call(self, module: nn.Module, args: Any, output: Any) -> Any:
        # If the call has frozen or unfrozen a gathered parameter, its shard must follow.
        for name in self._trainable_by_unit[module]:
            requires_grad = self._gathered[name].requires_grad
            if requires_grad != (name not in self._frozen_on_entry):
                self.parameters[name].requires_grad = requires_grad
        # An in-place operation on a view drops the hook by which FSDP gathers in the backward pass.
        output = map_tensors(lambda t: t.clone() if t.requires_grad and is_view(t) else t, output)
        for tensor in flat_tensors(output):
            if tensor.requires_grad and tensor.grad_fn:
                tensor.register_hook(self._on_gradient)
        return output

    def _on_gradient(self, gradient: Tensor) -> None:
        """If the loss itself takes a gradient, keep the weights until the real backward pass."""
        if self._is_in_forward and torch.is_grad_enabled() and not self._stays_gathered:
            self._keep_gathered(True)
            notice(SECOND_ORDER_NOTICE)

    def _keep_gathered(self, keep: bool) -> None:
        """Turn resharding after the forward and the backward pass off, or back on."""
        self._stays_gathered = keep
        for unit in self._units:
            reshards = self.reshard_after_forward and unit is not self.module and not keep
            unit.set_reshard_after_forward(reshards, recurse=False)
            unit.set_reshard_after_backward(not keep, recurse=False)

    @contextmanager
    def micro_batch_context(self, last: bool) -> Iterator[None]:
        self._is_in_forward = True
        yield
        if self._stays_gathered:
            self.settle()

    def evaluate(self, call: Callable[[nn.Module], None]) -> None:
        with self.micro_batch_context(last=True):
            super().evaluate(call)

    def visible_parameters(self) -> Iterable[tuple[str, Tensor]]:
        return [*self.parameters.items(), *self._gathered.items()]

    def keep_writes(self, written: Mapping[str, Tensor]) -> list[str]:
        lost = []
        for shard in (*self.shards(), *self.working_shards()):
            # A write to a shard itself, or to a scalar, has reached the master already.
            gathered = written.get(shard.name)
            if gathered is None or gathered is self.parameters[shard.name]:
                continue
            if is_dtensor(gathered) or is_freed(gathered) or gathered.dtype != shard.storage.dtype:
                lost.append(shard.name)
            else:
                shard.copy_from(gathered)
        return list(dict.fromkeys(lost))

    def lost_hooks(self) -> list[str]:
        return []

    def is_at_rest(self, tensor: Tensor) -> bool:
        if self._tp_group and getattr(tensor, "device_mesh", None) == self._tp_group.mesh:
            return is_freed(local_part(tensor))  # a gathered weight, or an activation
        return is_dtensor(tensor) or is_freed(tensor)

    def gathering_modules(self) -> list[nn.Module]:
        return self._units[:-1]

    @property
    def computes_on_half_weights(self) -> bool:
        return bool(self.engine_precision.param_dtype != torch.float32)

    def place_buffer(self, buffer: Tensor) -> Tensor:
        return super().place_buffer(self.engine_precision.convert_buffer(buffer))

    def backward(self, loss: Tensor, last: bool) -> None:
        # Every micro-batch reduce-scatters: deferring that would keep unsharded gradients.
        self._is_in_forward = False
        for name in list(self._frozen_on_entry):
            # A later call may have found it frozen for a moment, as PEFT's `disable_adapter` does.
            if getattr(*self._slots[name]).requires_grad:
                self._gathered[name].requires_grad = self.parameters[name].requires_grad = True
                self._frozen_on_entry.remove(name)
        if self._tp_group:
            self._tp_group.record_loss(loss)
        with self._unused_tracker.backward(loss, self._trainable) as unused_names:
            # FSDP reduces only parameters with a gradient, so in a used unit, all must have one.
            for names in self._trainable_by_unit.values() if unused_names else ():
                if unused_names.issuperset(names):
                    continue
                for name in unused_names.intersection(names):
                    if self.parameters[name].requires_grad:
                        fill_missing_gradient(self._gathered[name])
            loss.backward()
        if self._stays_gathered:
            # A gradient may have arrived after FSDP had reduced its block. FSDP reduces such
            # leftovers at the end of a backward pass, so run an empty one.
            self.module(lambda model: torch.zeros((), requires_grad=True).clone()).backward()

    def step(self, clip: Clip) -> float:
        for name, master in self._masters.items():
            parameter = self.parameters[name]
            gradient, parameter.grad = parameter.grad, None
            if name in self._scalars:
                gradient = torch.zeros_like(parameter) if gradient is None else gradient
                gradient = self.world.data.sum(gradient).div_(self.world.data.size)
            master.data = local_part(parameter)  # FSDP's lazy initialisation may move a shard
            master.grad = None if gradient is None else local_part(gradient)
        if self._tp_group:
            gradients = {name: m.grad for name, m in self._masters.items() if m.grad is not None}
            self._tp_group.finish_gradients(gradients, self.world)
        return super().step(self.sparing_unreached(clip))

    @property
    def needs_proof(self) -> bool:
        return self._tp_group is not None

    def prove(self, run: Callable[[], Any]) -> None:
        assert self._tp_group
        check_forward(self._tp_group, self.world, self.precision.compute_dtype, run)

    def gathered_together(self) -> list[list[str]]:
        return list(self._trainable_by_unit.values())

    def grad_norm(self) -> float:
        own = [m.grad for n, m in self._masters.items() if not self._placement.is_duplicate(n)]
        squares = sum_of_squares([grad for grad in own if grad is not None], self.world.device)
        return math.sqrt(self.coalesced.send(squares, is_part=True) / self._placement.replicas)

    def settle(self) -> None:
        if self._stays_gathered:
            self._keep_gathered(False)
        for unit in self._units:  # a forward pass with no backward leaves weights gathered
            unit.reshard()

    def _local_shard(self, name: str) -> Shard:
        return self._placement.local_shard(name, self.parameters[name], self._masters.get(name))

    def shards(self) -> list[Shard]:
        local = map(self._local_shard, self.parameters)
        return [replace(s, size=0) if self._placement.is_duplicate(s.name) else s for s in local]

    def working_shards(self) -> list[Shard]:
        is_duplicate = self._placement.is_duplicate
        names = (n for n in self.parameters if n in self._scalars or is_duplicate(n))
        return list(map(self._local_shard, names))

    def replica(self) -> tuple[int, int]:
        return self._placement.replica, self._placement.replicas
