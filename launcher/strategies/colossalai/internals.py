"""Drives the engine for the ColossalAI strategies. Every use of its private names is here.

Importing this imports the engine, so the strategies check the version first.
"""

import logging
import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from launcher.base.errors import Failure
from launcher.base.nested import map_tensors
from launcher.distributed.shard import Shard, padded_slice
from launcher.distributed.torch_internals.tensors import is_freed
from launcher.model.operations import is_in_place, operation_name, reads_values
from launcher.strategies.base import Setup
from launcher.strategies.colossalai.frozen import FrozenShards
from launcher.strategies.colossalai.loading import import_booster
from launcher.strategies.gradients import unused_error
from launcher.strategies.streams import JoinedStreams
from launcher.strategies.unused_parameters import OrderedGradients, fill_missing_gradient

import_booster()

from colossalai.accelerator import CpuAccelerator, CudaAccelerator, set_accelerator  # noqa: E402
from colossalai.amp.naive_amp.mixed_precision_mixin import BF16MixedPrecisionMixin  # noqa: E402
from colossalai.booster import Booster  # noqa: E402
from colossalai.booster.plugin import GeminiPlugin, LowLevelZeroPlugin  # noqa: E402
from colossalai.tensor import colo_parameter, colo_tensor, param_op_hook  # noqa: E402
from colossalai.tensor.param_op_hook import ColoParamOpHook, ColoParamOpHookManager  # noqa: E402
from colossalai.zero.gemini import gemini_optimizer  # noqa: E402
from colossalai.zero.gemini.chunk import Chunk  # noqa: E402

_STEPS_IN_PARTS = (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD)


class BoosterEngine(ABC):
    """A model and its optimizer inside a Booster, behind one interface for both plugins."""

    def __init__(self, job: Setup, optimizer: object, plugin: Callable[[], Any]) -> None:
        use_device(job.world.device)
        self.parameters = job.parameters
        self.trainable = {name: p for name, p in job.parameters.items() if p.requires_grad}
        self.rank = job.world.rank
        self.booster = Booster(plugin=plugin())
        self.module, self.optimizer, *_ = self.booster.boost(job.objective, optimizer)

    @abstractmethod
    def begin_backward(self, unused_names: set[str]) -> None:
        """Prepare for a backward pass that will give these parameters no gradient."""

    @abstractmethod
    def gradients(self) -> list[Tensor]:
        """This rank's part of the reduced gradient."""

    @abstractmethod
    def step(self, prepare: Callable[[], None]) -> None:
        """Step, calling `prepare` once the master weights have their fp32 gradients."""

    def is_released(self, tensor: Tensor) -> bool:
        """Whether a tensor's memory is gone, and using it would not bring it back."""
        is_fetched = (
            isinstance(tensor, colo_parameter.ColoParameter) and ColoParamOpHookManager.has_hook()
        )
        return not is_fetched and is_freed(tensor)

    @abstractmethod
    def clear(self) -> None:
        """Drop the accumulated gradients."""

    @abstractmethod
    def masters(self) -> list[Shard]:
        """This rank's slices of the trainable parameters' fp32 master weights."""

    @abstractmethod
    def working_copies(self) -> list[Shard]:
        """This rank's slices of the weights that the model computes with."""


class ZeroEngine(BoosterEngine):
    """The Booster with its low-level ZeRO plugin."""

    def __init__(self, job: Setup, optimizer: Optimizer, **arguments: Any) -> None:
        overlap = job.world.device.type == "cuda" and job.world.size > 1
        super().__init__(
            job,
            optimizer,
            lambda: LowLevelZeroPlugin(
                overlap_communication=overlap, cast_inputs=False, **arguments
            ),
        )
        zero = self.optimizer
        # The launcher has the norm and has looked for overflow; the engine need not do it again.
        zero.mixed_precision_mixin = None
        zero._compute_grad_norm = lambda **_: 0.0
        zero._unscale_and_clip_grads = lambda *_: self._prepare()
        if job.plan.train.may_accumulate(job.world.size):
            add = zero._add_grad  # it would sum the micro-batches in half precision
            zero._add_grad = lambda gradient, *where: add(gradient.float(), *where)
        self._order: OrderedGradients | None = None
        if zero._partition_grads or overlap:  # otherwise it reduces in order after the pass
            groups = list(zero._working_param_groups.values())
            self._order = zero._add_to_bucket = OrderedGradients(groups, zero._add_to_bucket)

    def begin_backward(self, unused_names: set[str]) -> None:
        if self._order:
            self._order.begin(self.trainable, unused_names)
            return
        for name in unused_names:
            if self.trainable[name].requires_grad:
                fill_missing_gradient(self.trainable[name])

    def gradients(self) -> list[Tensor]:
        (store,) = self.optimizer.pg_to_grad_store.values()
        groups = range(self.optimizer.num_param_groups)
        return [grad for group in groups for grad in store.get_working_grads_by_group_id(group)]

    def step(self, prepare: Callable[[], None]) -> None:
        self._prepare = prepare
        self.optimizer.step()

    def clear(self) -> None:
        self.optimizer.zero_grad()

    def masters(self) -> list[Shard]:
        shards = []
        for name, parameter in self.trainable.items():
            master = self.optimizer.working_to_master_param[id(parameter)]
            start, size = padded_slice(parameter.numel(), master.numel(), self.rank)
            shards.append(Shard(name, start, size, master))
        return shards

    def working_copies(self) -> list[Shard]:
        return [Shard.whole(name, parameter) for name, parameter in self.parameters.items()]


class _GeminiOptimizerAdapter:
    """Lets Gemini drive a torch optimizer, where it expects one of its own compiled ones."""

    def __init__(self, optimizer: Optimizer, part_size: float) -> None:
        self.optimizer, self._part_size = optimizer, part_size
        self.param_groups = optimizer.param_groups
        self.state: dict[Tensor, dict[str, Any]] = defaultdict(dict)
        self.zero_grad = optimizer.zero_grad
        self.prepare: Callable[[], None] = lambda: None

    def step(self, div_scale: float) -> None:
        """The optimizer needs fp32 copies of the gradients, so it takes a part at a time."""
        waiting = [(p, p.grad) for group in self.param_groups for p in group["params"]]
        self.zero_grad()
        while True:
            size = 0
            while waiting and size < self._part_size:
                master, gradient = waiting.pop()
                master.grad, size = gradient.float(), size + gradient.numel()
            self.prepare()
            self.optimizer.step()
            self.zero_grad()
            if not waiting:
                return


gemini_optimizer._AVAIL_OPTIM_LIST.add(_GeminiOptimizerAdapter)
# The engine fetches no weight for `weight.T` or `1 - weight`, which then read freed memory.
colo_parameter.is_no_hook_op = lambda func: not reads_values(func) or operation_name(func) == "data"


def _mark_results(ctx: Any, parameters: list[Tensor], *results: Tensor) -> tuple[Tensor, ...]:
    """The engine's own returns its arguments, which autograd then forbids writing to."""
    ctx.params = parameters
    return tuple(result.detach() for result in results)


# For that reason the engine gives every activation a class that runs `h.mul_(2)` as `h.mul(2)`, so
# that the write is lost without a word. Here, activations are plain tensors.
param_op_hook.PostFwdPreBwd.forward = staticmethod(_mark_results)
colo_tensor._convert_output = colo_parameter._convert_output = lambda output, _: output
colo_tensor.INPALCE_MAPPING.clear()

_engine_dispatch = colo_parameter.ColoParameter.__torch_function__.__func__


def _dispatch(cls: type, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    """Give a write to an activation, such as `h += weight`, copies of the weights that it reads.

    The engine would hand the operation an alias of `h`, whose history autograd cannot change.
    """
    target = args[0] if args and is_in_place(func) else None
    if ColoParamOpHookManager.has_hook() and type(target) is Tensor:
        args, kwargs = map_tensors(
            lambda each: each.clone() if isinstance(each, cls) else each, (args, kwargs or {})
        )
        return func(*args, **kwargs)
    return _engine_dispatch(cls, func, types, args, kwargs)


colo_parameter.ColoParameter.__torch_function__ = classmethod(_dispatch)


class _WeightGuard(ColoParamOpHook):  # type: ignore[misc]
    """Keeps the recipe from reading freed memory: Gemini frees a weight after each operation on it.

    Where an operation would return a view of a weight, such as `weight.T`, it returns a copy.
    """

    def __init__(self, parameters: Mapping[str, Tensor]) -> None:
        self.copies: list[tuple[str, Tensor]] = []  # of this pass, each under its weight's name
        self._names = {id(parameter): name for name, parameter in parameters.items()}

    def pre_forward(self, params: list[Tensor]) -> None:
        self._operands = {
            p.untyped_storage().data_ptr(): self._names.get(id(p), "") for p in params
        }

    def rewrite_op(self, func: Any) -> Any:
        operands = self._operands

        def copied(value: Any) -> Any:
            if type(value) in (list, tuple):
                return type(value)(map(copied, value))
            if isinstance(value, Tensor) and (
                name := operands.get(value.untyped_storage().data_ptr())
            ):
                self.copies.append((name, value := value.clone()))
            return value

        return func if is_in_place(func) else lambda *args, **kwargs: copied(func(*args, **kwargs))

    def post_forward(self, params: list[Tensor]) -> None:
        pass

    def pre_backward(self, params: list[Tensor]) -> None:
        if torch.is_grad_enabled():
            raise Failure(
                "the loss takes a gradient with create_graph through "
                f"{self._names[id(params[0])]}, and Gemini frees the weights that such a graph "
                "refers to.\nUse another strategy, such as colossalai or fsdp."
            )

    post_backward = post_forward


class GeminiEngine(BoosterEngine):
    """The Booster with its Gemini plugin, which keeps weights in chunks."""

    def __init__(
        self,
        job: Setup,
        optimizer: Optimizer,
        dtype: torch.dtype,
        chunk_size: int,
        offload: bool,
        **arguments: Any,
    ) -> None:
        ranks = job.world.size
        # Chunks that stay gathered would count accumulated gradients once for each rank.
        chunks = {ranks: {"chunk_size": -(-chunk_size // ranks) * ranks, "keep_gathered": False}}
        for parameter in job.parameters.values():
            if parameter.requires_grad:
                # The engine hands autograd a gradient with no memory, which autograd reads if its
                # layout is not the parameter's.
                parameter.register_hook(Tensor.contiguous)
        self.frozen = FrozenShards(job, dtype, is_active=ColoParamOpHookManager.has_hook)
        # Another optimizer may keep a count of its own steps.
        self._adapter = _GeminiOptimizerAdapter(
            optimizer, chunk_size // 4 if type(optimizer) in _STEPS_IN_PARTS else math.inf
        )
        self._order = [id(p) for group in optimizer.param_groups for p in group["params"]]
        super().__init__(
            job,
            self._adapter,
            lambda: GeminiPlugin(
                chunk_config_dict=chunks,
                enable_gradient_accumulation=True,
                # With it, accumulated chunks are freed while another stream still uses them, and
                # an offloaded chunk keeps a pinned copy that goes stale when we write its weights.
                enable_async_reduce=False,
                offload_optim_frac=float(offload),
                **arguments,
            ),
        )
        self.frozen.restore_integers()
        self._chunks = self.module.chunk_manager
        # The launcher scales the loss and checks for overflow, and the bf16 mixin does neither. The
        # fp16 one would read the device four times to do it again.
        self.optimizer.mix_precision_mixin = BF16MixedPrecisionMixin()
        # Its own logger walks the whole stack after each pass, for a line that it then drops.
        self.module._logger = logging.getLogger("colossalai")
        self.guard = _WeightGuard(job.parameters)
        self.module.hooks += [self.frozen, self.guard]

    def begin_backward(self, unused_names: set[str]) -> None:
        if unused_names:  # it would wait for ever to reduce their chunks
            raise unused_error(sorted(unused_names), "use strategy=colossalai or strategy=fsdp")

    def gradients(self) -> list[Tensor]:
        chunks = [chunk.grad_chunk for chunk in self._chunks.get_chunks(self.module.fp16_params)]
        return [chunk.payload[: chunk.valid_end] for chunk in chunks]

    def step(self, prepare: Callable[[], None]) -> None:
        self._adapter.prepare = prepare
        self.optimizer.step()

    def clear(self) -> None:
        self.optimizer.zero_grad()
        # The engine does not reset this after an overflow, and would keep the infinite gradient.
        self._chunks.accumulating_grads = False

    def masters(self) -> list[Shard]:
        stepped = {self._order[i]: p for i, p in self.optimizer.id_to_fake_params.items()}
        return [
            self._shard(name, parameter, master=True, stepped_as=stepped.get(id(parameter)))
            for name, parameter in self.trainable.items()
        ]

    def working_copies(self) -> list[Shard]:
        chunked = [self._shard(name, p, master=False) for name, p in self.trainable.items()]
        return [*chunked, *self.frozen.shards]

    def _shard(
        self, name: str, parameter: Tensor, master: bool, stepped_as: Tensor | None = None
    ) -> Shard:
        chunk = self._chunks.get_chunk(parameter)
        place = chunk.tensors_info[parameter]
        begin = max(place.offset, chunk.shard_begin)
        size = max(0, min(place.end, chunk.shard_end) - begin)
        storage = (chunk.paired_chunk if master else chunk).payload
        storage = storage[begin - chunk.shard_begin :][:size]
        return Shard(name, begin - place.offset, size, storage, 0, stepped_as)


class _CpuAsDevice(CpuAccelerator):  # type: ignore[misc]
    """Presents the CPU as a GPU: the engine takes "cpu" to mean offloaded, and expects streams."""

    def __init__(self) -> None:
        super().__init__()
        self._name = "cuda"

    def device_count(self) -> int:
        return 1

    def Stream(self, *args: Any, **kwargs: Any) -> None:
        return None

    def current_stream(self, device: Any = None) -> None:
        return None

    def stream(self, stream: Any) -> Any:
        return nullcontext()


class _NonBlockingCuda(CudaAccelerator):  # type: ignore[misc]
    """ColossalAI's CUDA accelerator, whose `synchronize` makes streams wait, and not the host.

    That is safe under offload too, since this engine's copies to the host are blocking.
    """

    def __init__(self) -> None:
        super().__init__()
        streams = JoinedStreams()
        self.Stream, self.synchronize = streams.new, streams.join


def use_device(device: torch.device) -> None:
    if device.type != "cpu":
        set_accelerator(_NonBlockingCuda())
        return
    set_accelerator(_CpuAsDevice())
    # Gemini's shards must stay where it computes, which here is also where it would offload to.
    Chunk.shard_device = property(lambda _: torch.device("meta"), lambda *_: None)
    Chunk.shard_move = lambda *_, **__: None
