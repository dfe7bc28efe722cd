"""The base classes of the strategies that run on an engine: FSDP, DeepSpeed and ColossalAI."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from launcher.base.notices import notice
from launcher.distributed.shard import Shard, padded_slice
from launcher.distributed.torch_internals.autograd import accumulation_hooks
from launcher.precision import Precision
from launcher.records.plan import Plan
from launcher.strategies.adaptation import keep_recurrent_weights_in_place, move_unregistered_state
from launcher.strategies.base import Clip, Setup, Strategy
from launcher.strategies.unused_parameters import UnusedParameterTracker
from launcher.targets import Factory

ENGINE_DEVICES = ("cpu", "cuda")
SECOND_ORDER_NOTICE = (
    "the loss takes a gradient through the model with create_graph, so the weights stay gathered "
    "from there to the end of the micro-batch."
)
_MANY_MICRO_BATCHES = 8


class EnginePrecision:
    """Translates the run's `Precision` into one engine's settings and calls.

    Each engine has a subclass, which its `EngineStrategy` builds from `strategy.precision_plugin`.
    """

    def __init__(self, precision: Precision) -> None:
        self.precision = precision

    def check(self, plan: Plan) -> None:
        """Raise `Unsupported` for a precision that the engine cannot run. See `Strategy.check`."""


class EngineStrategy(Strategy):
    """A strategy that hands the model to an engine, and makes up for what engines do differently.

    It moves the module state that they overlook, finds the gradient hooks that they bypass, and
    keeps unused parameters out of the update. For that, a subclass must run its backward pass
    inside `self._unused_tracker.backward`, and pass its `clip` through `sparing_unreached`.
    """

    needs_process_group = True
    """Engines use `torch.distributed` even with one rank."""

    def __init__(self, precision_plugin: Factory, **plugins: Any) -> None:
        """`precision_plugin` builds the engine's `EnginePrecision` from the run's precision."""
        super().__init__(**plugins)
        self.engine_precision = precision_plugin(self.precision)
        self._trainable: dict[str, Tensor] = {}

    @property
    def is_sharded(self) -> bool:
        """Whether `capabilities` shards anything. DeepSpeed's stage 0 does not."""
        return bool(self.capabilities.shards)

    def check(self, plan: Plan) -> None:
        """Check the engine's precision. An override checks the engine's version, and calls this."""
        self.engine_precision.check(plan)

    def plugins(self) -> dict[str, object]:
        """Adds the engine's precision to the plugins that run.json records."""
        return {**super().plugins(), "engine_precision": self.engine_precision}

    def setup(self, job: Setup) -> None:
        """Adapt the model to the engine, call `wrap`, and note the engine's own hooks."""
        self._trainable = {n: p for n, p in job.parameters.items() if p.requires_grad}
        if self.is_sharded and job.world.size > 1:
            self.hardware.favour_memory()
        if self.is_sharded:
            keep_recurrent_weights_in_place(job.objective)
        move_unregistered_state(job.objective, job.world.device)
        super().setup(job)
        self._unused_tracker = UnusedParameterTracker(
            list(self._trainable), self.gathered_together(), job.world
        )
        self._model_modules = list(job.objective.modules())[1:]
        self._hooks_at_setup = {
            name: len(accumulation_hooks(p)) for name, p in self._trainable.items()
        }

    def lost_hooks(self) -> list[str]:
        """The parameters that have gained a post-accumulate-grad hook since `setup`.

        The engine's own hook takes the gradient away before a later one could change it.
        """
        # The engine's own hook takes the gradient away before a later one could change it.
        hooks = ((name, accumulation_hooks(p)) for name, p in self._trainable.items())
        return [name for name, now in hooks if len(now) > self._hooks_at_setup[name]]

    def gathering_modules(self) -> list[nn.Module]:
        """Every module of the model, if the weights are sharded.

        Even one with no weights counts, since calling it may set off a prefetch.
        """
        # Even a module with no weights counts, since calling it may set off a prefetch.
        return self._model_modules if "weights" in self.capabilities.shards else []

    def replica(self) -> tuple[int, int]:
        """One replica, if anything is sharded. Override it for hybrid sharding."""
        return (0, 1) if self.is_sharded else super().replica()

    def gathered_together(self) -> list[list[str]]:
        """The names of the trainable parameters in each unit that the engine all-gathers as one.

        Every rank calls it once, after `wrap`. Override it if the weights are sharded: a step then
        fails with an explanation if only some ranks use a unit.
        """
        return []

    def sparing_unreached(self, clip: Clip) -> Clip:
        """Wrap `clip` so that it first sets `.grad` to None on parameters that no rank has used.

        The optimizer then skips those, as in plain PyTorch. All ranks must call this once in
        `step`, before `grad_norm`, whose all-reduce carries the flags.
        """
        names = self._unused_tracker.find_unused_on_all_ranks(self.coalesced)

        def drop_unused_and_clip(optimizer: Optimizer, norm: float) -> None:
            self.coalesced.send()  # fills `names`, unless `grad_norm` has already sent it
            for shard in (*self.shards(), *self.working_shards()) if names else ():
                if shard.name in names:
                    shard.optimizer_key.grad = None
            clip(optimizer, norm)

        return drop_unused_and_clip


def frozen_master_shards(job: Setup) -> list[Shard]:
    """Allocate host memory for this rank's slices of the frozen weights, in full precision.

    ZeRO keeps only a rounded copy of those, and a checkpoint must give back the originals.
    """
    shards = []
    for name, parameter in job.parameters.items():
        if not parameter.requires_grad:
            numel = parameter.numel()
            start, size = padded_slice(numel, -(-numel // job.world.size), job.world.rank)
            dtype = torch.float32 if parameter.is_floating_point() else parameter.dtype
            shards.append(Shard(name, start, size, torch.empty(size, dtype=dtype)))
    return shards


def notice_bf16_accumulation(plan: Plan, instead: str) -> None:
    """Warn if many micro-batches' gradients will be summed in bf16, which has only 8 bits."""
    train, ranks = plan.train, plan.world_size
    most = (
        train.largest_micro_batch(ranks) if train.finds_micro_batch else train.micro_batches(ranks)
    )
    if most > _MANY_MICRO_BATCHES:
        notice(
            f"{plan.choice('strategy')} sums a step's micro-batches in bf16, which with up to "
            f"{most} of them loses accuracy; {instead} sums them in fp32."
        )
