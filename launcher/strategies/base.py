import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from launcher.distributed.coalescing import CoalescedAllReduce
from launcher.distributed.shard import Shard
from launcher.distributed.torch_internals import step_optimizer
from launcher.distributed.world import World
from launcher.hardware import Hardware
from launcher.precision import Precision
from launcher.runs.plan import Plan
from launcher.strategies.capabilities import Capabilities
from launcher.strategies.footprint import Footprint, ModelSizes
from launcher.strategies.gradients import sum_of_squares

_HALF = (torch.float16, torch.bfloat16)

Clip = Callable[[Optimizer, float], None]
"""Unscales and clips the gradients that an optimizer holds, given their global, scaled norm.

Call it just before the optimizer's step. Fused Adam and AdamW divide as they read the gradients,
so for them it only sets the divisor, `optimizer.grad_scale`, and `.grad` stays scaled and
unclipped. With `+optimizer.fused=false`, it changes `.grad` itself.
"""


@dataclass(frozen=True)
class Setup:
    """What a strategy is given to wrap."""

    plan: Plan
    world: World
    objective: nn.Module  # holds the model; calling it computes the loss
    parameters: dict[str, nn.Parameter]  # under the recipe's own names
    blocks: Sequence[nn.Module]
    make_optimizer: Callable[[Mapping[str, Tensor]], Optimizer]  # given a tensor for each name
    steps_at_once: bool = False  # whether that optimizer must have all gradients in one call


class Strategy:
    """Decides where tensors live and how they travel. The base class uses one device."""

    needs_process_group = False  # even with one rank
    compiles_blocks = False  # whether train.compile takes each block alone, or the whole loss

    world: World
    module: nn.Module
    optimizer: Optimizer  # the torch optimizer, inside any wrapper of an engine's
    parameters: dict[str, nn.Parameter]

    def __init__(self, hardware: Hardware, precision: Precision) -> None:
        self.hardware = hardware
        self.precision = precision

    # What it supports

    @property
    def capabilities(self) -> Capabilities:
        return Capabilities()

    @property
    def needs_warmup_pass(self) -> bool:
        """Whether a process runs one filler micro-batch before its first real one."""
        return False

    @property
    def needs_proof(self) -> bool:
        """Whether it has changed how the model computes, in a way that `prove` must check."""
        return False

    def prove(self, run: Callable[[], Any]) -> None:
        """Refuse unless the model computes what it did. `run` is a pass that leaves no trace."""

    def reconcile(self, plan: Plan) -> Plan:
        """The plan with what the strategy's own settings add to it. This runs before `check`."""
        return plan

    def check(self, plan: Plan) -> None:
        """Raise `Unsupported` for what this strategy cannot run. It must not import an engine."""

    @property
    def master_dtype(self) -> torch.dtype:
        """The dtype of the weights that the optimizer steps."""
        return self.precision.weight_dtype

    @property
    def working_dtype(self) -> torch.dtype:
        """The dtype in which the model's own parameters rest."""
        return self.precision.weight_dtype

    @property
    def computes_on_half_weights(self) -> bool:
        """Whether the weights that the recipe sees are in half precision."""
        return self.working_dtype != torch.float32

    def plugins(self) -> dict[str, object]:
        return {"strategy": self, "precision": self.precision, "hardware": self.hardware}

    # Wrapping

    def import_engine(self) -> None:
        """Import what `wrap` needs. That can be slow, so it is outside `train.timeout`."""

    def arrange(self, world: World) -> World:
        """The world with its data axis. By default, every rank gets its own part of a batch."""
        return world

    def setup(self, job: Setup) -> None:
        self.world = job.world
        self.parameters = job.parameters
        self.module, self.optimizer = self.wrap(job)

    def footprint(self, plan: Plan, sizes: ModelSizes) -> Footprint | None:
        """For `estimate`, if this strategy shards and it knows its engine's buffers."""
        return None

    def wrap(self, job: Setup) -> tuple[nn.Module, Optimizer]:
        """Place the model. Its weights are written afterwards, through the shards."""
        job.objective.to(job.world.device)
        # In a Gaudi's lazy mode, that has replaced the parameters.
        job.parameters.update(job.objective.get_submodule("model").named_parameters())
        return job.objective, job.make_optimizer(job.parameters)

    def place_buffer(self, buffer: Tensor) -> Tensor:
        return buffer.to(self.world.device)

    def teardown(self) -> None:
        """Let go of what the engine holds."""

    # One step

    @cached_property
    def coalesced(self) -> CoalescedAllReduce:
        """A `grad_norm` that reads its result through this spares the step a message."""
        return CoalescedAllReduce(self.world)

    def micro_batch_context(self, last: bool) -> AbstractContextManager[Any]:
        """Entered around one forward and backward pass."""
        return nullcontext()

    def backward(self, loss: Tensor, last: bool) -> None:
        """Run one micro-batch's backward pass.

        After the last micro-batch of a step, the gradients must be summed over them and averaged
        over the data axis.
        """
        loss.backward()

    def gradients(self) -> list[Tensor]:
        return [
            p.grad for g in self.optimizer.param_groups for p in g["params"] if p.grad is not None
        ]

    def grad_norm(self) -> float:
        """The norm of the whole gradient, still scaled, and the same on every rank."""
        return math.sqrt(self.coalesced.send(sum_of_squares(self.gradients(), self.world.device)))

    def step(self, clip: Clip) -> float:
        """Clip and step if the gradient's norm is finite, clear the gradient, return the norm."""
        norm = self.grad_norm()
        if math.isfinite(norm):
            clip(self.optimizer, norm)
            step_optimizer(self.optimizer)
        for group in self.optimizer.param_groups:
            for parameter in group["params"]:
                parameter.grad = None
        return norm

    def discard_gradients(self) -> None:
        """Forget the gradient that a step's passes have left, so that they can be run again."""
        self.optimizer.zero_grad()
        for parameter in self.parameters.values():
            parameter.grad = None

    def evaluate(self, call: Callable[[nn.Module], None]) -> None:
        """Run `call` on the model, with gradients off."""
        self.module(call)

    def settle(self) -> None:
        """Bring the weights to rest, before and after an evaluation and before a checkpoint."""

    # What the recipe does to the weights

    def visible_parameters(self) -> Iterable[tuple[str, Tensor]]:
        """Each tensor that the recipe may be given as a parameter, with that parameter's name."""
        return self.parameters.items()

    def keep_writes(self, written: Mapping[str, Tensor]) -> list[str]:
        """Carry what the loss has just written to parameters over to the master weights.

        Returns the names for which that cannot be done exactly.
        """
        if not self.working_shards():
            return []
        is_whole = "weights" not in self.capabilities.shards
        lost = [n for n, tensor in written.items() if not is_whole or tensor.dtype in _HALF]
        for shard in self.shards():
            if shard.name in written and shard.name not in lost:
                shard.copy_from(written[shard.name])
        return lost

    def lost_hooks(self) -> list[str]:
        """The parameters that have a gradient hook which would not take effect."""
        return []

    def is_at_rest(self, tensor: Tensor) -> bool:
        """Whether a tensor is a weight, or a view of one, that is sharded at this moment."""
        return False

    def gathering_modules(self) -> list[nn.Module]:
        """The modules whose calls gather weights, which all ranks must therefore call together."""
        return []

    # State

    def shards(self) -> list[Shard]:
        """This rank's part of the master weights, frozen ones included."""
        return [Shard.whole(name, parameter) for name, parameter in self.parameters.items()]

    def working_shards(self) -> list[Shard]:
        """Copies of the weights, which are written along with the masters and never saved."""
        return []

    def replica(self) -> tuple[int, int]:
        """This rank's number among those that hold the same shards, and how many they are."""
        return self.world.rank, self.world.size
