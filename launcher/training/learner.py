"""A recipe's model, placed by a strategy: what runs forward and backward."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from launcher.base.errors import Failure, some
from launcher.base.nested import map_tensors
from launcher.data.seeding import derive, seed_host
from launcher.data.sources import MicroBatch
from launcher.distributed.lockstep import OutOfStep
from launcher.distributed.world import World
from launcher.inspection.inspector import Inspector
from launcher.model.buffers import Buffers
from launcher.model.graph import observed_dtype
from launcher.model.objective import named_means
from launcher.recipe import Recipe
from launcher.runs.settings import Settings
from launcher.strategies import Strategy
from launcher.training.phase import Phase


@dataclass(frozen=True)
class Layout:
    """The model's parameters as the recipe built them, before any engine changed their shapes."""

    shapes: dict[str, list[int]]
    aliases: dict[str, str]  # for each further name of a tied tensor, its first name
    frozen: list[str]


@dataclass
class Learner:
    """Runs the recipe's code on one micro-batch at a time, with the right seeds and contexts."""

    recipe: Recipe
    model: nn.Module
    layout: Layout
    buffers: Buffers
    strategy: Strategy
    inspector: Inspector
    world: World
    settings: Settings
    compute_dtype: torch.dtype | None = None  # once it has been seen

    def __post_init__(self) -> None:
        self.hardware = self.strategy.hardware

    def write(self, values: Iterable[tuple[str, Tensor]]) -> None:
        """Give the named parameters and buffers rank 0's values. All ranks must call it."""
        shards = defaultdict(list)
        for shard in (*self.strategy.shards(), *self.strategy.working_shards()):
            shards[shard.name].append(shard)
        buffers = dict(self.model.named_buffers())
        for name, value in values:
            self.world.overwrite([value])  # the recipe may have drawn it without the seed
            if name in buffers:
                buffers[name].copy_(value)
            for shard in shards[name]:
                shard.copy_from(value)

    def _kernels(self) -> AbstractContextManager[Any]:
        if self.settings.train.compile:
            return nullcontext()
        return self.hardware.compute_context(self.strategy.precision.compute_dtype)

    def _reseed(self, *parts: object) -> None:
        seed = derive(self.settings.seed, *parts)
        seed_host(seed)
        self.hardware.seed(seed)

    def accumulate(
        self, phase: Phase, micro: MicroBatch, factor: float, last: bool
    ) -> dict[str, Tensor]:
        """Add `factor` times a micro-batch's gradient to the step's. Returns the recipe's means."""
        self._reseed(self.recipe.step, micro.offset)
        batch = self.hardware.to_device(micro.batch)
        means: dict[str, Tensor] = {}

        def call(model: nn.Module) -> Tensor:
            result = self.inspector.forward(phase.loss, model, batch)
            means.update(self.inspector.whole_means(named_means(result)))
            return means["loss"]

        buffers = None if micro.weight else self.buffers.snapshot()  # a filler leaves no trace
        with self._kernels(), self.strategy.micro_batch_context(last):
            loss = self.strategy.module(call)
            if not loss.requires_grad:
                raise Failure(
                    "the recipe's loss() gave a tensor that no parameter affects.\n"
                    "To leave a batch out, have the recipe's weight() give 0 for it."
                )
            if self.compute_dtype is None:
                self.compute_dtype = observed_dtype(loss)
            if buffers is None and self.settings.train.activation_checkpointing:
                buffers = self.buffers.snapshot()  # recomputing would update BatchNorm again
            # An engine must get a new tensor: DeepSpeed divides the gradient of its own output.
            is_needless = factor == 1 and not self.strategy.needs_process_group
            self.inspector.backward(loss.float() if is_needless else loss.float() * factor, last)
        self.hardware.mark_step()
        if buffers:
            self.buffers.restore(buffers)
        return means

    @torch.no_grad()
    def infer(
        self,
        method: Callable[[nn.Module, Any], Any],
        micro: MicroBatch,
        offset: int,
        is_first: bool,
    ) -> Any:
        """Call the recipe's `loss` or `predict` on the micro-batch that starts at `offset`.

        Raises `OutOfStep` on all ranks if they do not call the same modules.
        """
        self._reseed("evaluation", offset)
        # New containers, in case the recipe pops from them. A pass may be repeated, and then the
        # tensors must be new too.
        copy = Tensor.clone if self.inspector.lockstep.is_needed else lambda tensor: tensor
        batch = self.hardware.to_device(map_tensors(copy, micro.batch))
        results: list[Any] = []
        errors: list[BaseException] = []

        def call(model: nn.Module) -> None:
            try:
                with self.inspector.evaluation_pass(is_first=is_first):
                    results.append(method(model, batch))
            except (Exception, OutOfStep) as error:  # the engine must still finish its pass
                errors.append(error)

        try:
            with self._kernels():
                self.strategy.evaluate(call)
        finally:
            if errors:
                self.strategy.settle()
                raise errors[0]
        self.hardware.mark_step()
        return results[0]

    def check_still_frozen(self) -> None:
        if not self.layout.frozen:
            return
        learning = {name for name, p in self.strategy.visible_parameters() if p.requires_grad}
        if thawed := [name for name in self.layout.frozen if name in learning]:
            raise Failure(
                f"{some(thawed)} were frozen when the run began, so the optimizer lacks them.\n"
                "Train them in a second run, with checkpoint.init_from."
            )
