"""`Strategy`, the base class of everything that can be chosen with `strategy=`.

A strategy decides where the weights, gradients and optimizer state live, and how ranks exchange
them. It never changes the result, which is that of plain PyTorch on the undivided global batch. The
launcher itself splits the batch, weights and scales the loss, clips, keeps buffers equal across
ranks and writes checkpoints, so an engine's own versions of these must be turned off.

The order of calls in a run:

1. In the command, before any job starts: `__init__`, `reconcile`, `check`, `capabilities`. There is
   no device or process group, and this may be a login node.
2. On each rank: the same again on a new instance, then `import_engine`. The process group is
   formed, and `arrange` is called.
3. The recipe builds its model on the host. `setup` calls `wrap`, and `place_buffer` moves the
   buffers. The initial or restored weights are then written into `shards` and `working_shards`.
4. In each step, for each micro-batch, inside `micro_batch_context`: the module that `wrap` returned
   is called, and then `backward`. After the last one comes `step`, which calls `grad_norm`.
5. An evaluation calls `evaluate` for each micro-batch, with `settle` before and after them all. A
   checkpoint calls `settle`, and saves `shards`.
6. `teardown`.

From 2 on, all ranks make these calls in the same order and run equally many micro-batches, so those
methods may use collectives, unless their docstrings say otherwise.

The base class trains on one device. The least that a data-parallel strategy must override is
`backward`. This one is complete for a model that uses all its parameters in every step:

    class AllReduce(Strategy):
        def backward(self, loss, last):
            loss.backward()
            for gradient in self.gradients() if last else []:
                self.world.data.sum(gradient).div_(self.world.data.size)

One that wraps the model overrides `wrap`. One that shards anything also overrides `capabilities`,
`grad_norm`, `shards` and `replica`, and `working_shards` if the model computes with copies of the
master weights. If it shards the weights too, it adds `settle`, `is_at_rest` and
`gathering_modules`. `EngineStrategy`, in engine.py, has what the shipped sharding strategies share.

To use a strategy, write `_target_: my_file.AllReduce` in conf/strategy/NAME.yaml. Any other key
there is an argument of its constructor. `python -m launcher verify strategy=NAME` compares it with
plain PyTorch.
"""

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
from launcher.distributed.torch_internals.optimizers import step_optimizer
from launcher.distributed.world import World
from launcher.hardware import Hardware
from launcher.precision import Precision
from launcher.records.plan import Plan
from launcher.strategies.capabilities import Capabilities
from launcher.strategies.footprint import Footprint, ModelSizes
from launcher.strategies.gradients import sum_of_squares

_HALF = (torch.float16, torch.bfloat16)

Clip = Callable[[Optimizer, float], None]
"""Unscales and clips the gradients that an optimizer holds, given their global, scaled norm.

`Strategy.step` is given one, and must call it just before the optimizer's step. Fused Adam and
AdamW divide as they read the gradients, so for them it only sets the divisor,
`optimizer.grad_scale`, and `.grad` stays scaled and unclipped. With `+optimizer.fused=false`, it
changes `.grad` itself.
"""


@dataclass(frozen=True)
class Setup:
    """The argument of `Strategy.setup` and `Strategy.wrap`: one rank's model, ready to wrap."""

    plan: Plan
    """The run's resolved settings, such as `plan.train` and `plan.world_size`."""
    world: World
    """The ranks, as `Strategy.arrange` returned them, and this rank's device."""
    objective: nn.Module
    """The module to wrap. It holds the recipe's model as `objective.model`, still on the host.

    `objective(call)` returns `call(model)`, under autocast. The batch is inside `call`, where no
    engine can cast or move it.
    """
    parameters: dict[str, nn.Parameter]
    """Every parameter, frozen ones included, under its name in the recipe's model."""
    blocks: Sequence[nn.Module]
    """The recipe's blocks, such as transformer layers, inner ones first: the units to shard by."""
    make_optimizer: Callable[[Mapping[str, Tensor]], Optimizer]
    """Builds the optimizer. Call it once, with the tensor to step for each trainable name.

    That may be the parameter itself, or this rank's shard of it.
    """
    steps_at_once: bool = False
    """Whether that optimizer must get all gradients in one call of its `step`, and not in parts."""


class Strategy:
    """Decides where tensors live and how ranks exchange them. The base class uses one device.

    Master weights are those that the optimizer steps and that checkpoints hold. Working weights are
    those that the model computes with. They are the same tensors unless an engine keeps copies, as
    ZeRO does in half precision.
    """

    needs_process_group = False
    """Set it if the strategy needs a process group even with one rank, as engines do.

    A step that runs out of memory is then never retried in the same process.
    """
    compiles_blocks = False
    """Set it if `train.compile` must compile each block alone, and not the whole loss."""

    world: World
    """The ranks and this rank's device. `setup` sets this and the next three attributes."""
    module: nn.Module
    """What `wrap` returned. A training pass calls it as it would call `Setup.objective`."""
    optimizer: Optimizer
    """The torch optimizer that `wrap` returned, inside any wrapper of an engine's."""
    parameters: dict[str, nn.Parameter]
    """The model's parameters by name. If `wrap` replaces the objects, it must update this."""

    def __init__(self, hardware: Hardware, precision: Precision) -> None:
        """Called in the command and again on each rank, so it must not touch a device.

        A subclass adds its config keys as annotated arguments, and passes `**plugins` on to this.
        """
        self.hardware = hardware
        self.precision = precision

    # What it supports

    @property
    def capabilities(self) -> Capabilities:
        """What this strategy shards, and what it cannot run. Override it if it has either.

        It is read in the command and on every rank, at any time after `reconcile`.
        """
        return Capabilities()

    @property
    def shards_frozen_models(self) -> bool:
        """Whether the launcher shards a recipe's `@frozen` models. By default, as the weights."""
        return "weights" in self.capabilities.shards

    @property
    def needs_warmup_pass(self) -> bool:
        """Whether each process runs one discarded training pass before its first real one.

        Return True if the engine's first pass rounds differently from later ones, which would make
        a resume inexact. It is read after `setup`, and must be the same on all ranks.
        """
        return False

    @property
    def needs_proof(self) -> bool:
        """Whether `prove` is to be called. It is read after `setup`, and all ranks must agree.

        Return True if the strategy has changed how the model computes, as tensor parallelism does.
        """
        return False

    def prove(self, run: Callable[[], Any]) -> None:
        """Raise `Refusal` on all ranks unless the changed model computes what the original did.

        If `needs_proof`, all ranks call it once, before their first pass. `run` makes an evaluation
        pass with no side effects, on a batch that all ranks share, and returns the recipe's result.
        """

    def reconcile(self, plan: Plan) -> Plan:
        """Return the plan with whatever this strategy's settings add to it. Do not change `plan`.

        It is called before `check`: in the command, and again on each rank with the plan that it
        returned there, so it must be idempotent. Use `plan.with_values` to make a changed copy.
        """
        return plan

    def check(self, plan: Plan) -> None:
        """Raise `Unsupported` for a plan that this strategy cannot run.

        It is called in the command and on each rank. It must not import an engine or use a device.
        """

    @property
    def master_dtype(self) -> torch.dtype:
        """The dtype of the master weights. Override it if the engine chooses its own.

        It is read in the command and on every rank, at any time after `reconcile`.
        """
        return self.precision.weight_dtype

    @property
    def working_dtype(self) -> torch.dtype:
        """The dtype of the model's own parameters between passes.

        Each rank casts the model to it before `setup`. Override it if the engine keeps
        half-precision working weights beside the masters.
        """
        return self.precision.weight_dtype

    @property
    def computes_on_half_weights(self) -> bool:
        """Whether the weights that the recipe sees during a pass are in half precision.

        If so, every rank retries in fp32 an operation that rejects mixed dtypes. Override it if the
        engine casts weights as it gathers them, as FSDP does.
        """
        return self.working_dtype != torch.float32

    def plugins(self) -> dict[str, object]:
        """The plugins in use, by role. As a run starts, rank 0 records their classes in run.json.

        Extend it if the strategy has a plugin of its own.
        """
        return {"strategy": self, "precision": self.precision, "hardware": self.hardware}

    # Wrapping

    def import_engine(self) -> None:
        """Import the libraries that `wrap` needs. Each rank calls it before joining the others.

        Imports can be slow, so this call does not count towards `train.timeout`.
        """

    def arrange(self, world: World) -> World:
        """Return `world` with its data axis, `world.data`: the ranks that split a batch.

        All ranks call it once, before the recipe is built. By default each rank gets its own part
        of a batch. If some ranks must get the same samples, return `world.with_data_groups(...)`.
        """
        return world

    def setup(self, job: Setup) -> None:
        """Set `world`, `parameters`, `module` and `optimizer`. All ranks call it once.

        Override `wrap` instead, unless there is work to do around it.
        """
        self.world = job.world
        self.parameters = job.parameters
        self.module, self.optimizer = self.wrap(job)

    def footprint(self, plan: Plan, sizes: ModelSizes) -> Footprint | None:
        """A rank's memory for gradients and the engine's buffers, or None if that is not known.

        Only the `estimate` command calls it, without `setup`, for a strategy that shards.
        """
        return None

    def wrap(self, job: Setup) -> tuple[nn.Module, Optimizer]:
        """Place `job.objective` on the device, and return the module to call and the optimizer.

        All ranks call it once, from `setup`. The optimizer must come from `job.make_optimizer`. The
        parameters' values need not be kept or broadcast: they are written afterwards, through
        `shards` and `working_shards`.
        """
        job.objective.to(job.world.device)
        # In a Gaudi's lazy mode, that has replaced the parameters.
        job.parameters.update(job.objective.get_submodule("model").named_parameters())
        return job.objective, job.make_optimizer(job.parameters)

    def place_buffer(self, buffer: Tensor) -> Tensor:
        """Return one of the model's buffers on the device, in the dtype in which it is to stay.

        Every rank calls it for each buffer as the model is set up, and for any further buffer that
        a checkpoint brings. It must not communicate.
        """
        return buffer.to(self.world.device)

    def teardown(self) -> None:
        """Free what the engine holds. All ranks call it after the last checkpoint, before export.

        It is not called if the run fails.
        """

    # One step

    @cached_property
    def coalesced(self) -> CoalescedAllReduce:
        """The step's one small all-reduce, into which the trainer packs flags. Do not override it.

        A `grad_norm` that reads its result through `coalesced.send` saves the step a collective.
        """
        return CoalescedAllReduce(self.world)

    def micro_batch_context(self, last: bool) -> AbstractContextManager[Any]:
        """A context that all ranks enter around each micro-batch's forward and backward pass.

        `last` is true for the last micro-batch before `step`. DDP returns `no_sync()` for others.
        """
        return nullcontext()

    def backward(self, loss: Tensor, last: bool) -> None:
        """Run one micro-batch's backward pass. All ranks call it, inside `micro_batch_context`.

        `loss` is already weighted and scaled, so do not divide it by the number of micro-batches.
        By the time `step` takes the norm, the gradients must be summed over the micro-batches and
        averaged over the data axis, `world.data`. `last` is true for the last one before `step`.
        """
        loss.backward()

    def gradients(self) -> list[Tensor]:
        """The gradient tensors that this rank holds, for `grad_norm`. It must not communicate.

        Override it if the engine keeps them elsewhere than in the `.grad` of the optimizer's
        tensors.
        """
        return [
            p.grad for g in self.optimizer.param_groups for p in g["params"] if p.grad is not None
        ]

    def grad_norm(self) -> float:
        """The L2 norm of the whole gradient, still scaled. All ranks call it, from `step`.

        It must be the same on every rank, since it decides whether they skip the update. The
        default suits replicated gradients. For sharded ones, return the square root of
        `self.coalesced.send(local_sum_of_squares, is_part=True)`. Without `coalesced`, the trainer
        cannot veto a step that it must run again, and has to fail the run instead.
        """
        return math.sqrt(self.coalesced.send(sum_of_squares(self.gradients(), self.world.device)))

    def step(self, clip: Clip) -> float:
        """Update the weights and return `grad_norm()`. All ranks call it after the last `backward`.

        If the norm is finite, call `clip(self.optimizer, norm)` and then step the optimizer. If
        not, leave the weights and the optimizer's state untouched. Either way, clear the gradients.
        """
        norm = self.grad_norm()
        if math.isfinite(norm):
            clip(self.optimizer, norm)
            step_optimizer(self.optimizer)
        for group in self.optimizer.param_groups:
            for parameter in group["params"]:
                parameter.grad = None
        return norm

    def discard_gradients(self) -> None:
        """Drop the accumulated gradients without an update. All ranks call it together.

        It is called when a step's passes are to be run again, and after user code that may have
        left gradients behind. Override it if the engine keeps gradients in buffers of its own.
        """
        self.optimizer.zero_grad()
        for parameter in self.parameters.values():
            parameter.grad = None

    def evaluate(self, call: Callable[[nn.Module], None]) -> None:
        """Run a forward pass that has no backward pass, by handing `call` to the wrapped module.

        All ranks call it for each such micro-batch, with gradients off. Override it if the engine
        must prepare for the pass, or must not see it.
        """
        self.module(call)

    def settle(self) -> None:
        """Reshard gathered parameters, and finish any pending weight averaging.

        All ranks call it before and after an evaluation, before a checkpoint, and whenever the
        weights are about to be swapped or passes run again. It must be safe to call twice in a row,
        and after a forward pass that has raised or has had no backward pass.
        """

    # What the recipe does to the weights. The launcher asks these so that it can raise an error
    # where a recipe would otherwise train differently than in plain PyTorch. One rank may call them
    # alone, so they must not communicate. The defaults suit a strategy that does not shard.

    def visible_parameters(self) -> Iterable[tuple[str, Tensor]]:
        """Each tensor that the recipe may see as a parameter, with that parameter's name.

        It is called around passes, to watch those tensors. If the engine swaps in gathered tensors
        or copies during a pass, list those too.
        """
        return self.parameters.items()

    def keep_writes(self, written: Mapping[str, Tensor]) -> list[str]:
        """Copy what the recipe has just written to parameters in place into the master weights.

        It is called after a pass that has written to any, as `nn.Embedding(max_norm=...)` does.
        `written` has those tensors by name. Return the names for which the copy cannot be exact,
        which fails the run.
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
        """The names of the parameters with a user's gradient hook that the engine would bypass.

        It is called before the backward passes that get the full checks, such as a run's first. Any
        name fails the run.
        """
        return []

    def is_at_rest(self, tensor: Tensor) -> bool:
        """Whether a tensor is a weight, or a view of one, that is sharded or freed at this moment.

        It is called during checked passes, to catch a weight that is read while it is not gathered.
        """
        return False

    def gathering_modules(self) -> list[nn.Module]:
        """The modules whose calls all-gather weights. It is called once, after `setup`.

        The launcher then checks that all ranks call them in the same order, which prevents a hang.
        """
        return []

    # State. Checkpoints, initial weights and the EMA all go through these. They are called on every
    # rank, at any time after `setup`, and must not communicate.

    def shards(self) -> list[Shard]:
        """This rank's slices of the master weights, frozen ones included.

        Each must refer to the live tensor, since the launcher writes through it. Together, the
        ranks of one replica must cover each parameter exactly once. The optimizer's state is found
        by `Shard.optimizer_key`.
        """
        return [Shard.whole(name, parameter) for name, parameter in self.parameters.items()]

    def working_shards(self) -> list[Shard]:
        """This rank's slices of any working copies of the weights.

        Whatever the launcher writes to the masters, it writes to these too. They are never saved.
        """
        return []

    def replica(self) -> tuple[int, int]:
        """This rank's index among the ranks that hold the same shards, and their number.

        Those ranks share the writing of a checkpoint. A fully sharded strategy returns `(0, 1)`.
        """
        return self.world.rank, self.world.size
