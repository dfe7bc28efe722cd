"""Drives the engine for the `DeepSpeed` strategy. Every use of DeepSpeed's private names is here.

Importing this imports the engine, so the strategy checks the version first.
"""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import deepspeed
import torch
from deepspeed.accelerator import set_accelerator
from deepspeed.accelerator.cpu_accelerator import CPU_Accelerator
from deepspeed.accelerator.cuda_accelerator import CUDA_Accelerator
from deepspeed.runtime.zero import parameter_offload
from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus
from deepspeed.utils import set_z3_leaf_module
from pydantic import ValidationError

from launcher.base.errors import Refusal
from launcher.base.notices import notice
from launcher.distributed.shard import Shard, padded_slice
from launcher.strategies.base import Setup
from launcher.strategies.deepspeed.buffers import fitted
from launcher.strategies.deepspeed.leaf_modules import LeafModules, find_leaf_modules
from launcher.strategies.deepspeed.reconcile import stage_of
from launcher.strategies.deepspeed.saved_views import SavedViews
from launcher.strategies.engine import SECOND_ORDER_NOTICE
from launcher.strategies.footprint import ModelSizes
from launcher.strategies.proxy_optimizer import ProxyOptimizer
from launcher.strategies.streams import JoinedStreams
from launcher.strategies.unused_parameters import OrderedGradients, fill_missing_gradient


class _PortableCpu(CPU_Accelerator):  # type: ignore[misc]
    """DeepSpeed's CPU accelerator, made to allow fp16 on any processor and to compile nothing."""

    def is_fp16_supported(self) -> bool:
        return True

    def create_op_builder(self, name: str) -> Any:
        return None if name == "ShareMemCommBuilder" else super().create_op_builder(name)


class _NonBlockingCuda(CUDA_Accelerator):  # type: ignore[misc]
    """DeepSpeed's CUDA accelerator, whose `synchronize` makes streams wait, and not the host."""

    def __init__(self) -> None:
        super().__init__()
        self._streams = JoinedStreams()
        self.synchronize = self._streams.join

    @property
    def Stream(self) -> Any:
        return self._streams.new

    def current_stream(self, device_index: int | None = None) -> torch.cuda.Stream:
        return self._streams.non_blocking(torch.cuda.current_stream(device_index))


def use_device(device: torch.device, host_must_wait: bool) -> None:
    """Choose DeepSpeed's accelerator, and let it join the existing process group."""
    if device.type == "cpu":
        set_accelerator(_PortableCpu())
    else:
        set_accelerator(CUDA_Accelerator() if host_must_wait else _NonBlockingCuda())
    deepspeed.init_distributed(torch.distributed.get_backend(), auto_mpi_discovery=False)


def check_blocks(source: str, blocks: dict[str, Any]) -> None:
    """Refuse a block of a config that the engine's own reader rejects."""
    for name, block in blocks.items():
        try:
            deepspeed.DeepSpeedConfig(
                {"train_micro_batch_size_per_gpu": 1, name: copy.deepcopy(block)}
            )
        except ValidationError as error:
            fault = error.errors()[0]
            key = ".".join([name, *map(str, fault["loc"])])
            raise Refusal(
                f"{source}: DeepSpeed rejects {key} ({fault['msg']}).\nCorrect it, or remove it."
            ) from None
        except (AssertionError, ValueError, TypeError) as error:
            raise Refusal(f"{source}: DeepSpeed rejects its {name} block: {error}") from None


class Engine:
    """A model inside a DeepSpeed engine, and the torch optimizer that really steps it.

    ZeRO joins the parameters into flat tensors, and is given a `ProxyOptimizer` for those. The real
    optimizer steps one view of them for each parameter, so each keeps its own state and step count.
    """

    def __init__(self, job: Setup, config: dict[str, Any], dtype: torch.dtype) -> None:
        self._device, self.offloads = job.world.device, _offloads(config)
        use_device(self._device, self.offloads or bool(config.get("wall_clock_breakdown")))
        self.parameters = job.parameters
        self._trainable = {name: p for name, p in job.parameters.items() if p.requires_grad}
        self.rank = job.world.rank
        self.stage = stage_of(config)
        config = _engine_config(config, job, dtype)

        # At stage 0 the engine is configured for fp32, and checks the weights' dtype as it starts.
        if self.stage == 0:
            _cast(job, torch.float32)
        leaf_modules = find_leaf_modules(job) if self.stage == 3 else []
        for module in leaf_modules:
            set_z3_leaf_module(module, True)
        if self.stage == 3:
            # Left to itself, the engine moves the whole model to the device before sharding it.
            offload = config["zero_optimization"].get("offload_param", {})
            deepspeed.zero.Init(
                module=job.objective,
                config_dict_or_path=config,
                dtype=dtype,
                remote_device="cpu" if offload.get("device") == "cpu" else None,
                pin_memory=offload.get("pin_memory", False),
            )
        else:
            job.objective.to(job.world.device)
        self.proxy = ProxyOptimizer(self._trainable.values())
        self.module, self.zero, *_ = deepspeed.initialize(
            model=job.objective, optimizer=self.proxy, config=config
        )
        if self.stage == 0:
            _cast(job, dtype)
        find_masters = self._masters_by_parameter if self.stage == 3 else self._masters_by_partition
        self._flat_shards = list(find_masters()) if self.stage else []
        self.masters = [
            replace(shard, storage=torch.nn.Parameter(shard.values), offset=0)
            for shard in self._flat_shards
        ]
        views = {shard.name: shard.storage for shard in self.masters}
        self.optimizer = job.make_optimizer(views or self._trainable)
        self._order: OrderedGradients | None = None
        if self.stage == 2:
            self._order = OrderedGradients(self.zero.bit16_groups, self.zero.process_gradients)
            self.zero.process_gradients = self._order
        self.leaf_modules = LeafModules(self._take_leaf_hooks(leaf_modules))
        self._kept_gathered: list[Any] = []
        self._has_evaluated = False  # in the latest pass
        if self.stage == 3:
            self._keep_gathered_for_second_order(self.zero.parameter_offload)
            _gather_outside_inference_mode(self.zero.parameter_offload)
            _invalidate_stale_traces(self.zero.parameter_offload)
            if self._device.type == "cuda":
                self._keep_gradients_until_reduced()
            SavedViews(job.objective, self._gather_for_backward)
            self.zero._partition_all_parameters()  # so the first pass starts as later ones do
        self.measure_norm: Callable[[], float] = float
        if self.stage and not self.offloads:
            self._leave_norm_to_strategy()

    def _leave_norm_to_strategy(self) -> None:
        """Make the engine get the gradient's norm, and with it any overflow, from `measure_norm`.

        By itself it would take two collectives and three reads of the device to find them.
        """
        self.zero.check_overflow = lambda **_: None
        if self.stage == 3:
            self.zero._get_norm_groups = lambda: [torch.tensor(self.measure_norm())]
        else:
            self.zero.scaled_global_norm = lambda: torch.tensor(self.measure_norm())

    def reduced_gradients(self) -> list[torch.Tensor]:
        """This rank's part of the gradient, inside the engine's step and without offload."""
        return [part for group in self.zero.averaged_gradients.values() for part in group]

    @contextmanager
    def pass_context(self, *, has_backward: bool) -> Iterator[None]:
        """Entered around a forward pass, and its backward pass if it has one."""
        if self.stage < 3:
            yield
            return
        self.leaf_modules.begin_pass()
        # The trace of a forward pass alone would decide what a training pass keeps gathered.
        if has_backward and self._has_evaluated:
            _invalidate_trace(self.zero.parameter_offload)
        self._has_evaluated = not has_backward
        if self._device.type == "cuda":
            # By itself, the all-gather stream does not wait for pending writes to the shards.
            written = torch.cuda.current_stream().record_event()
            self.zero._get_param_coordinator().wait_for_external_allgather_dependencies([written])
        # Autograd runs later operations first, but numbers them by thread. On a GPU, it would
        # build a `create_graph` graph on a thread of its own, and so run that graph out of turn.
        with torch.autograd.set_multithreading_enabled(False):
            yield

    def _take_leaf_hooks(self, leaves: list[torch.nn.Module]) -> dict[torch.nn.Module, Any]:
        """The engine's own hooks would run too early for a leaf whose input has no gradient."""
        handles = self.zero._leaf_module_hooks if leaves else []
        hooks = {
            leaf: leaf._backward_hooks.pop(handle.id)
            for leaf, handle in zip(
                self.zero.leaf_parameters if leaves else (), handles, strict=True
            )
        }
        return {leaf: hooks.get(leaf) for leaf in leaves}

    def begin_backward(self, unused_names: set[str]) -> None:
        """Prepare for a backward pass that will give these parameters no gradient."""
        if self._order:
            self._order.begin(self._trainable, unused_names)
        elif self.stage == 1:  # the other stages make up for a missing gradient themselves
            for name in unused_names:
                fill_missing_gradient(self._trainable[name])

    @contextmanager
    def gradients_by_parameter(self) -> Iterator[None]:
        """Give the views their parts of the gradients that the engine is about to step with."""
        stepped = set(map(id, self.proxy.param_groups[0]["params"]))
        for whole, view in zip(self._flat_shards, self.masters, strict=True):
            if id(whole.storage) in stepped and whole.storage.grad is not None:
                view.storage.grad = whole.within(whole.storage.grad)
        yield
        for view in self.masters:
            view.storage.grad = None

    def _keep_gathered_for_second_order(self, offload: Any) -> None:
        """The graph that `create_graph` makes refers to weights, which must then stay gathered."""
        fetch = offload.pre_sub_module_backward_function

        def fetch_and_keep(module: torch.nn.Module) -> None:
            if torch.is_grad_enabled() and not self._kept_gathered:
                notice(SECOND_ORDER_NOTICE)
                parameters: dict[str, Any] = self.parameters
                self._kept_gathered = [p for p in parameters.values() if not p.is_external_param]
                for parameter in self._kept_gathered:
                    parameter.is_external_param = True  # the engine never releases those
            fetch(module)

        offload.pre_sub_module_backward_function = fetch_and_keep

    def _keep_gradients_until_reduced(self) -> None:
        """Keep each gradient's memory alive until the reduction stream has read it.

        Without `contiguous_gradients`, the engine frees it too early if the parameter is so small
        that this rank has none of it.
        """
        # Not `partition_grads`: if that is replaced, the engine stops clearing unused gradients.
        name = "_DeepSpeedZeroOptimizer_Stage3__avg_scatter_grads"
        scatter = getattr(self.zero, name)

        def record_and_scatter(parameters: list[Any], dtype: torch.dtype) -> Any:
            for parameter in parameters:
                parameter.grad.record_stream(torch.cuda.current_stream())
            return scatter(parameters, dtype)

        setattr(self.zero, name, record_and_scatter)

    def end_pass(self) -> None:
        while self._kept_gathered:
            self._kept_gathered.pop().is_external_param = False

    def zero_norm(self) -> torch.Tensor:
        return torch.as_tensor(self.zero._global_grad_norm)

    def release_gathered(self) -> None:
        self.end_pass()
        if self.stage == 3:
            self.zero._partition_all_parameters()
            # A pass that was cut short leaves the modules that it had entered on this stack.
            stack = parameter_offload.FWD_MODULE_STACK
            del stack[stack.index(self.module.module) + 1 :]

    def is_partitioned(self, tensor: torch.Tensor) -> bool:
        return getattr(tensor, "ds_status", None) is ZeroParamStatus.NOT_AVAILABLE

    def _gather_for_backward(self, module: torch.nn.Module, parameter: Any) -> None:
        """Gather a weight if the engine has not, as when a gradient bypasses a module's output."""
        if parameter.ds_status is not ZeroParamStatus.AVAILABLE:
            self.zero.parameter_offload.pre_sub_module_backward_function(module)

    def _masters_by_parameter(self) -> Iterator[Shard]:
        """At stage 3, each parameter is partitioned by itself."""
        for name, parameter in self._trainable.items():
            group, offset, _ = self.zero.grad_position[self.zero.get_param_id(parameter)]
            flat = self.zero.fp32_partitioned_groups_flat[group]
            yield Shard(name, *self._slice(parameter), flat, offset)

    def _masters_by_partition(self) -> Iterator[Shard]:
        """At stages 1 and 2, the parameters are concatenated, and each rank has an equal partition.

        The engine's own map of this, `_hp_mapping`, is wrong under `round_robin_gradients`.
        """
        names = {id(parameter): name for name, parameter in self.parameters.items()}
        (flat,) = self.zero.single_partition_of_fp32_groups
        (members,), (offsets,) = (
            self.zero.round_robin_bit16_groups,
            self.zero.round_robin_bit16_offsets,
        )
        for parameter, offset in zip(members, offsets, strict=True):
            at = offset - self.rank * len(flat)  # where the parameter begins in this partition
            begin, end = max(at, 0), min(at + parameter.numel(), len(flat))
            start, size, begin = (begin - at, end - begin, begin) if begin < end else (0, 0, 0)
            yield Shard(names[id(parameter)], start, size, flat, begin)

    def working_copies(self) -> list[Shard]:
        parameters: dict[str, Any] = self.parameters
        if self.stage == 3:
            return [Shard(name, *self._slice(p), p.ds_tensor) for name, p in parameters.items()]
        return [Shard.whole(name, p) for name, p in parameters.items()]

    def _slice(self, parameter: Any) -> tuple[int, int]:
        return padded_slice(parameter.ds_numel, parameter.partition_numel(), self.rank)


def _gather_outside_inference_mode(offload: Any) -> None:
    """Weights that are gathered or released in inference mode could never be trained again."""

    def outside(hook: Callable[[torch.nn.Module], None], module: torch.nn.Module) -> None:
        with torch.inference_mode(False) if torch.is_inference_mode_enabled() else nullcontext():
            hook(module)

    for name in ("pre_sub_module_forward_function", "post_sub_module_forward_function"):
        setattr(offload, name, partial(outside, getattr(offload, name)))


def _invalidate_stale_traces(offload: Any) -> None:
    """Drop stage 3's prefetch trace when a module has gained an external parameter.

    That is one which it uses without owning it. The engine would fail on the old trace, even later
    in the same pass.
    """
    counts: dict[torch.nn.Module, int] = {}

    def checked(fetch: Callable[[torch.nn.Module], None], module: torch.nn.Module) -> None:
        if (count := len(vars(module).get("_external_params", ()))) != counts.get(module, 0):
            counts[module] = count
            _invalidate_trace(offload)
        fetch(module)

    for name in ("pre_sub_module_forward_function", "pre_sub_module_backward_function"):
        setattr(offload, name, partial(checked, getattr(offload, name)))


def _invalidate_trace(offload: Any) -> None:
    if not (coordinator := offload.get_param_coordinator()).is_invalid_trace():
        coordinator._invalidate_trace()


def _offloads(config: dict[str, Any]) -> bool:
    blocks = (
        config["zero_optimization"].get(key) for key in ("offload_optimizer", "offload_param")
    )
    return any(block and block.get("device", "none") != "none" for block in blocks)


def _cast(job: Setup, dtype: torch.dtype) -> None:
    for parameter in job.parameters.values():
        if parameter.is_floating_point():
            parameter.data = parameter.data.to(dtype)


def _engine_config(config: dict[str, Any], job: Setup, dtype: torch.dtype) -> dict[str, Any]:
    """The reconciled config, with all that the launcher does itself turned off in the engine."""
    config = copy.deepcopy(config)
    per_rank = config["train_micro_batch_size_per_gpu"] * config["gradient_accumulation_steps"]
    config.update(
        # The engine only counts with this, and insists that it divides.
        train_batch_size=per_rank * job.world.size,
        managed_gradient_accumulation=False,
        gradient_clipping=0,
        zero_allow_untested_optimizer=True,
        zero_force_ds_cpu_optimizer=False,  # its own would need a compiler
    )
    # This timer makes the host wait for the device several times in each step.
    config.setdefault("timers", {"throughput": {"enabled": False}})
    zero = config["zero_optimization"]
    # It would replace torch's `linear` for the whole process. `SavedViews` does its work.
    zero["memory_efficient_linear"] = False
    # Below stage 2 the gradients are reduced inside the step, and the engine refuses an overlap.
    overlap = zero.get("overlap_comm", job.world.device.type == "cuda")
    zero["overlap_comm"] = overlap and zero["stage"] > 1

    # At stage 1 this setting would swap ZeRO's optimizer for another, with a layout of its own.
    accumulates = job.plan.train.may_accumulate(job.world.size)
    if accumulates and zero["stage"] > 1 and dtype != torch.float32:
        config.setdefault("data_types", {})["grad_accum_dtype"] = "fp32"
    if job.steps_at_once:
        zero["sub_group_size"] = 1 << 62
    return config | {"zero_optimization": fitted(zero, ModelSizes.of(job.objective, job.blocks))}
