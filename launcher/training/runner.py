"""A recipe's model, placed by a strategy: what runs forward and backward."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from launcher.base.errors import Failure, some
from launcher.base.nested import map_tensors
from launcher.data.seeding import derive, seed_host
from launcher.data.sources import MicroBatch
from launcher.distributed.collective_order import CollectiveMismatch
from launcher.distributed.world import World
from launcher.inspection.inspector import Inspector
from launcher.model.batch_norm import global_statistics
from launcher.model.buffers import Buffers
from launcher.model.engine_hooks import EngineHooks
from launcher.model.graph import observed_dtype
from launcher.model.objective import named_means
from launcher.optim.phase import Phase
from launcher.recipe import Recipe
from launcher.running import context
from launcher.runs.settings import Settings
from launcher.strategies import Strategy
from launcher.strategies.full_tensors import copies_by_name
from launcher.training.exact_means import Loss
from launcher.training.gather import GatherCache, GatherCacheMiss
from launcher.training.loss_terms import check_sum, weighted_sum
from launcher.training.sync import GlobalBatchInfo


@dataclass(frozen=True)
class ParameterLayout:
    """The model's parameters as the recipe built them, before any engine changed their shapes."""

    shapes: dict[str, list[int]]
    aliases: dict[str, str]  # for each further name of a tied tensor, its first name
    slots: list[tuple[str, nn.Module, str]]  # each holder of a parameter, and the key that it has
    frozen: list[str]


@dataclass
class ModelRunner:
    """Runs the recipe's code on one micro-batch at a time, with the right seeds and contexts."""

    recipe: Recipe
    model: nn.Module
    layout: ParameterLayout
    buffers: Buffers
    strategy: Strategy
    inspector: Inspector
    world: World
    settings: Settings
    hooks: dict[str, set[str]]  # the `@after_step` methods, and the parameters that each is given
    engine_hooks: EngineHooks
    may_split: bool  # whether a batch can ever be more than one micro-batch
    synchronises: bool  # whether the model has BatchNorm whose statistics are over all ranks
    compute_dtype: torch.dtype | None = None  # once it has been seen

    def __post_init__(self) -> None:
        self.hardware = self.strategy.hardware
        self.needs_proof = self.strategy.needs_proof
        self.peak_flops = self.hardware.peak_flops(self.strategy.precision.compute_dtype)

    def write(self, values: Iterable[tuple[str, Tensor]]) -> None:
        """Give the named parameters and buffers rank 0's values. All ranks must call it."""
        shards, buffers = copies_by_name(self.strategy), dict(self.model.named_buffers())
        for name, value in values:
            self.world.overwrite([value])  # the recipe may have drawn it without the seed
            if name in buffers:
                buffers[name].copy_(value)
            for shard in shards[name]:
                shard.copy_from(value)

    def _statistics(self, *, is_filler: bool) -> AbstractContextManager[Any]:
        if not self.synchronises:
            return nullcontext()
        return global_statistics(self.world.data, is_filler=is_filler)

    def _kernels(self) -> AbstractContextManager[Any]:
        if self.settings.train.compile:
            return nullcontext()
        return self.hardware.compute_context(self.strategy.precision.compute_dtype)

    def reseed(self, *parts: object) -> None:
        seed = derive(self.settings.seed, *parts)
        seed_host(seed)
        self.hardware.seed(seed)

    def _begin_pass(self, phase: Phase, micro: MicroBatch, may_recur: bool) -> Any:
        """Seed a training pass, and give it its batch, which a loss may change."""
        self.reseed(self.recipe.step, micro.offset, *filter(None, [phase.name]))
        context.is_filler = not micro.samples
        if may_recur or phase.name:
            return self.own_copy(micro.batch)
        return self.hardware.to_device(micro.batch)

    def own_copy(self, batch: Any) -> Any:
        """For a pass that may change its batch, where another pass is given the same one."""
        kind = self.world.device.type  # moving a tensor there copies it anyway
        own = map_tensors(lambda t: t.clone() if t.device.type == kind else t, batch)
        return self.hardware.to_device(own)

    def accumulate(
        self,
        phase: Phase,
        method: Loss,
        micro: MicroBatch,
        batch_info: GlobalBatchInfo,
        rows: GatherCache,
        *,
        last: bool,
    ) -> dict[str, Tensor]:
        """Add a micro-batch's share of the gradient to the step's. Returns the recipe's means."""
        # The batch's loss is the sum of weight * mean over the sum of the weights. Engines
        # average over the data axis, which its size undoes.
        share = micro.weight / batch_info.weight
        factor = share * self.world.data.size * phase.loss_scale
        batch = self._begin_pass(phase, micro, rows.may_repeat)
        means: dict[str, Tensor] = {}

        def call(model: nn.Module) -> Tensor:
            try:
                result = rows.call(
                    partial(self.inspector.forward, method, model, batch), micro, share
                )
            except GatherCacheMiss:  # the engine must still finish its pass
                return torch.zeros(())
            means.update(self.means_of(result, micro, phase.name or "loss"))
            return (
                weighted_sum(means, micro.counts, batch_info.counts)
                if micro.counts
                else means["loss"]
            )

        buffers = None if micro.weight else self.buffers.snapshot()  # a filler leaves no trace
        statistics = self._statistics(is_filler=not micro.samples)
        with self._kernels(), statistics, self.strategy.micro_batch_context(last):
            loss = self.strategy.module(call)
            if not means:
                raise GatherCacheMiss
            if not loss.requires_grad:
                raise Failure(
                    f"the recipe's {phase.name or 'loss'}() gave a tensor that no parameter "
                    "affects.\nTo leave a batch out, have the recipe's weight() give 0 for it."
                )
            if self.compute_dtype is None:
                self.compute_dtype = observed_dtype(loss)
            if buffers is None and self.settings.train.activation_checkpointing:
                buffers = self.buffers.snapshot()  # recomputing would update BatchNorm again
            # An engine must get a new tensor: DeepSpeed divides the gradient of its own output.
            is_needless = factor == 1 and not self.strategy.needs_process_group
            scaled = loss.float() if is_needless else loss.float() * factor
            self.inspector.backward(scaled, last, zeroed=phase.others)
        self.hardware.mark_step()
        if buffers:
            self.buffers.restore(buffers)
        return means

    def means_of(self, result: Any, micro: MicroBatch, method: str) -> dict[str, Tensor]:
        """What a loss has returned for a micro-batch, checked."""
        counts = micro.counts or {}
        means = named_means(result, counts, method)
        means = self.inspector.whole_means(means, counts or ["loss"])
        if counts and self.inspector.runs_full_checks:
            check_sum(means, counts)
        return means

    @torch.no_grad()
    def collect(self, phase: Phase, method: Loss, rows: GatherCache, micro: MicroBatch) -> None:
        """Run a training pass without gradients: to its end, or to its call of `gather`."""
        batch = self._begin_pass(phase, micro, may_recur=True)
        context.is_filler = True  # the pass that counts is yet to come

        def call(model: nn.Module) -> None:
            rows.call(partial(self.inspector.forward, method, model, batch), micro, 1.0)

        with self._kernels(), self._statistics(is_filler=not micro.samples):
            self.strategy.evaluate(call)
        self.hardware.mark_step()

    @torch.no_grad()
    def infer(
        self,
        method: Callable[[nn.Module, Any], Any],
        micro: MicroBatch,
        offset: int,
        is_first: bool,
    ) -> Any:
        """Call the recipe's `loss` or `predict` on the micro-batch that starts at `offset`.

        Raises `CollectiveMismatch` on all ranks if they do not call the same modules.
        """
        self.reseed("evaluation", offset)
        batch = self.own_copy(micro.batch)
        results: list[Any] = []
        errors: list[BaseException] = []

        def call(model: nn.Module) -> None:
            try:
                with self.inspector.evaluation_pass(is_first=is_first):
                    results.append(method(model, batch))
            except (Exception, CollectiveMismatch, GatherCacheMiss) as error:
                errors.append(error)  # the engine must still finish its pass

        try:
            with self._kernels(), self._statistics(is_filler=not micro.samples):
                self.strategy.evaluate(call)
        finally:
            if errors:
                self.strategy.settle()
                raise errors[0]
        self.hardware.mark_step()
        return results[0]

    @torch.no_grad()
    def infer_alone(self, function: Callable[[], Any], offset: int) -> Any:
        """Call code that uses the model on this rank only. Its weights must be whole."""
        self.reseed("evaluation", offset)
        autocast = self.strategy.precision.forward_context(self.hardware.device_type)
        with self._kernels(), autocast, self.inspector.lone_pass():
            result = function()
        self.hardware.mark_step()
        return result

    def prove(self, method: Callable[[nn.Module, Any], Any], micro: MicroBatch) -> None:
        """Let the strategy try the model out, which must be evaluating. All ranks must call it."""
        self.needs_proof, context.is_filler = False, True
        micro = self.world.broadcast(micro)

        def differentiable(model: nn.Module, batch: Any) -> Any:
            with torch.enable_grad():
                return method(model, batch)

        def run() -> Any:
            try:
                return self.infer(method, micro, 0, is_first=False)
            except Failure:  # a loss that takes gradients of its own
                return self.infer(differentiable, micro, 0, is_first=False)

        self.inspector.keep(list(self.layout.shapes))
        self.strategy.prove(run)

    def check_still_frozen(self) -> None:
        if not self.layout.frozen:
            return
        learning = {name for name, p in self.strategy.visible_parameters() if p.requires_grad}
        if thawed := [name for name in self.layout.frozen if name in learning]:
            raise Failure(
                f"{some(thawed)} were frozen when the run began, so the optimizer lacks them.\n"
                "Leave them trainable in model(), and freeze them for a time in the loss."
            )

    def paused(self) -> list[str]:
        """The parameters that began trainable, and that the recipe has frozen for now."""
        frozen = set(self.layout.frozen)
        return [
            n for n, p in self.strategy.parameters.items() if not (p.requires_grad or n in frozen)
        ]

    def pause(self, names: Iterable[str]) -> None:
        """Freeze these, and thaw the other parameters that began trainable."""
        names = set(names)
        for name in names.symmetric_difference(self.paused()):
            self.strategy.parameters[name].requires_grad = name not in names
