"""`ModelRunner`: every call of the recipe on the model, in training and in evaluation."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from launcher.base.errors import Failure
from launcher.base.nested import map_tensors
from launcher.data.seeding import derive, sample_seeds, seed_host
from launcher.data.sources import MicroBatch
from launcher.distributed.collective_order import CollectiveMismatch
from launcher.distributed.world import World
from launcher.inspection.inspector import Inspector
from launcher.marks import rollout_of
from launcher.model.batch_norm import global_statistics
from launcher.model.buffers import Buffers
from launcher.model.engine_hooks import EngineHooks
from launcher.model.graph import observed_dtype
from launcher.model.objective import NamedMeans, named_means
from launcher.optim.phase import Phase
from launcher.optim.schedule_free import evaluation_weights
from launcher.recipe import Recipe
from launcher.records.settings import Settings
from launcher.running import bindings, context
from launcher.strategies import Strategy
from launcher.strategies.base import Clip
from launcher.training.exact_means import Loss
from launcher.training.frozen_models import FrozenModels
from launcher.training.gather import GatherCache, GatherCacheMiss
from launcher.training.loss_terms import check_sum, weighted_sum
from launcher.training.metrics.flops import FlopsCounter
from launcher.training.metrics.stopwatch import ForwardStopwatch, is_sampled_step
from launcher.training.parameters import ParameterLayout
from launcher.training.sync import GlobalBatchInfo


class Position(NamedTuple):
    """Where a global batch is in the run, from which its samples' seeds follow."""

    when: int | str = "evaluation"  # in training, the step
    start: int = 0  # in an evaluation, the place of its first sample in the data set


class TrainingPass(NamedTuple):
    """One forward and backward pass over one micro-batch."""

    phase: Phase
    loss: Loss  # the phase's loss, which may be compiled or have its means rescaled
    micro: MicroBatch
    batch: GlobalBatchInfo
    gather_cache: GatherCache
    is_last: bool  # whether the engine is to reduce the gradient in it


@dataclass
class ModelRunner:
    """Calls the recipe on the model that a strategy has placed, one micro-batch at a time.

    Each call gets a seed that follows from its position in the run, the batch on the device, the
    precision's autocast, and the `Inspector`'s checks. `TrainStep` and `Evaluator` use it.
    """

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
    syncs_batch_norm: bool  # whether the model has BatchNorm whose statistics are over all ranks
    chained_batch_norms: dict[str, nn.Module]  # those that each rank's micro-batches update in turn
    frozen: FrozenModels
    compute_dtype: torch.dtype | None = None  # as seen in the first loss's autograd graph

    def __post_init__(self) -> None:
        self.hardware = self.strategy.hardware
        self.needs_proof = self.strategy.needs_proof
        self.rollout = rollout_of(self.recipe)
        self.updates_per_step = self.rollout.updates if self.rollout else 1
        self.update = 0  # which of those is being made
        self.peak_flops = self.hardware.peak_flops(self.strategy.precision.compute_dtype)
        self.flops = FlopsCounter(self._counts_flops)
        # Compiled code would be compiled again for other hooks.
        hooks = EngineHooks() if self.settings.train.compile else self.engine_hooks
        self.stopwatch = ForwardStopwatch(self.hardware, hooks)

    @property
    def step(self) -> int:
        return self.recipe.step

    # Training

    @contextmanager
    def training_pass(self, each: TrainingPass) -> Iterator[None]:
        """Entered around `forward` and `backward`."""
        micro = each.micro
        buffers = None if micro.weight else self.buffers.snapshot()  # a filler must not change them
        with (
            self.flops.around_pass(each.phase.name, micro.weight),
            self._kernels(),
            self._statistics(is_filler=not micro.samples),
            self.strategy.micro_batch_context(each.is_last),
        ):
            yield
        context.is_filler, bindings.sample_seeds = False, None
        self.hardware.mark_step()
        if buffers:
            self.buffers.restore(buffers)

    def forward(self, each: TrainingPass) -> tuple[Tensor, NamedMeans]:
        """A micro-batch's loss in fp32, and the means that the recipe has returned."""
        micro, name = each.micro, each.phase.name or "loss"
        batch = self._begin_pass(each.phase, micro, each.gather_cache.may_repeat)
        means = NamedMeans()

        def call(model: nn.Module) -> Tensor:
            nonlocal means
            loss = partial(self.inspector.forward, each.loss, model, batch)
            try:
                with self._timing(micro):
                    result = each.gather_cache.call(loss, micro, micro.weight / each.batch.weight)
            except GatherCacheMiss:  # the engine must still finish its forward pass
                return torch.zeros(())
            means = self.means_of(result, micro, name)
            if micro.counts:
                return weighted_sum(means, micro.counts, each.batch.counts)
            return means["loss"]

        loss = self.strategy.module(call)
        if not means:
            raise GatherCacheMiss
        if not loss.requires_grad:
            raise Failure(
                f"the recipe's {name}() gave a tensor that no parameter affects.\n"
                "To leave a batch out, have the recipe's weight() give 0 for it."
            )
        if self.compute_dtype is None:
            self.compute_dtype = observed_dtype(loss)
        return loss.float(), means

    def backward(self, loss: Tensor, each: TrainingPass) -> None:
        """Run the strategy's backward pass on a loss that has been weighted and scaled."""
        # Recomputing the activations would update BatchNorm's running statistics a second time.
        buffers = self.buffers.snapshot() if self.settings.train.activation_checkpointing else None
        self.inspector.backward(loss, each.is_last, zeroed=each.phase.others)
        if buffers:
            self.buffers.restore(buffers)

    @torch.no_grad()
    def forward_only(self, each: TrainingPass) -> None:
        """Run a training pass without gradients: to its end, or to its call of `gather`."""
        batch = self._begin_pass(each.phase, each.micro, may_repeat=True)
        context.is_filler = True  # the pass that counts is yet to come

        def call(model: nn.Module) -> None:
            loss = partial(self.inspector.forward, each.loss, model, batch)
            each.gather_cache.call(loss, each.micro, 1.0)

        with self._kernels(), self._statistics(is_filler=not each.micro.samples):
            self.strategy.evaluate(call)
        self.hardware.mark_step()

    def step_optimizer(self, phase: Phase, clip: Clip) -> float:
        """Have the strategy step a phase's optimizers. Returns the scaled gradient's norm."""
        coalesced = self.strategy.coalesced
        if phase.proxy:
            phase.proxy.on_step = phase.step
        if phase.may_draw:  # every rank must draw the same random numbers
            self.reseed(self.step, phase.name, "optimizer")
        norm = self.strategy.step(
            partial(self._clip_unless_vetoed, clip) if coalesced.has_veto else clip
        )
        coalesced.send()  # in case the strategy's `grad_norm` has not
        self.hardware.mark_step()
        return norm

    def _clip_unless_vetoed(self, clip: Clip, optimizer: Optimizer, scaled_norm: float) -> None:
        """A veto makes the norm NaN, unless a plugin computes the norm without `coalesced`."""
        self.strategy.coalesced.send()
        if self.strategy.coalesced.is_vetoed:
            raise Failure(
                "a classification loss has begun to ignore targets, and this strategy cannot run "
                "the step again: its grad_norm() does not use self.coalesced.\n"
                "Have the recipe's weight() count the targets."
            )
        clip(optimizer, scaled_norm)

    def _begin_pass(self, phase: Phase, micro: MicroBatch, may_repeat: bool) -> Any:
        """Seed a training pass, and return its batch on the device."""
        self.reseed(self.step, micro.offset, *filter(None, [phase.name, self.update]))
        context.is_filler = not micro.samples
        bindings.sample_seeds = partial(sample_seeds, self.settings.seed, self.step, micro.rows())
        if may_repeat or phase.name or self.updates_per_step > 1:
            return self.copy_to_device(micro.batch)
        return self.hardware.to_device(micro.batch)

    @property
    def is_timed(self) -> bool:
        """Whether the ranks compare this step's times, which the full checks would distort."""
        is_sampled = self.world.size > 1 and is_sampled_step(
            self.step, self.settings.train.log_every
        )
        return is_sampled and not self.inspector.runs_full_checks

    def _timing(self, micro: MicroBatch) -> AbstractContextManager[None]:
        return self.stopwatch.running(self.step, micro.weight) if self.is_timed else nullcontext()

    def _counts_flops(self) -> bool:
        """Counting is slow, so it joins the full checks, and only where the peak is known."""
        train = self.settings.train
        if self.peak_flops is None or not self.inspector.runs_full_checks:
            return False
        can_count = FlopsCounter.sees_compiled_code or not train.compile
        return can_count and self.step not in train.profiled_steps

    # Evaluation

    @contextmanager
    def evaluation_mode(self, phases: Sequence[Phase], *, is_saved: bool) -> Iterator[None]:
        """Give the model its mode and weights for evaluation, and afterwards restore it exactly.

        `phases` has the optimizers that may keep other weights for evaluation. `is_saved` says
        that training has ended and is saved, so that a change to the model can do no harm.
        """
        frozen = self.layout.temporarily_frozen(self.strategy)
        try:
            with (
                self.inspector.evaluating(is_saved=is_saved),
                evaluation_weights(phases, self.inspector.keep),
            ):
                yield
        finally:
            self.layout.freeze_temporarily(self.strategy, frozen)

    @torch.no_grad()
    def infer(
        self,
        method: Loss,
        micro: MicroBatch,
        at: Position,
        is_first: bool,
        seed_parts: Sequence[object] = (),
    ) -> Any:
        """Call one of the recipe's methods on a micro-batch, through the engine.

        Raises `CollectiveMismatch` on all ranks if they do not call the same sharded modules.
        """
        self.reseed(*seed_parts or (at.when, at.start + micro.offset))
        batch = self.copy_to_device(micro.batch)
        results: list[Any] = []
        errors: list[BaseException] = []

        def call(model: nn.Module) -> None:
            try:
                with self.inspector.evaluation_pass(is_first=is_first):
                    results.append(method(model, batch))
            except (Exception, CollectiveMismatch, GatherCacheMiss) as error:
                errors.append(error)  # the engine must still finish its forward pass

        try:
            with (
                self._kernels(),
                self._statistics(is_filler=not micro.samples),
                self.with_sample_seeds(micro, at),
            ):
                self.strategy.evaluate(call)
        finally:
            if errors:
                self.strategy.settle()
                raise errors[0]
        self.hardware.mark_step()
        return results[0]

    @contextmanager
    def local_inference(self, *seed_parts: object, is_watched: bool = True) -> Iterator[None]:
        """For code that calls the model without the engine. The weights must be unsharded."""
        self.reseed(*seed_parts)
        autocast = self.strategy.precision.forward_context(self.hardware.device_type)
        with torch.no_grad(), self._kernels(), autocast, self.inspector.local_pass(is_watched):
            yield
        self.hardware.mark_step()

    def prove(self, method: Loss, micro: MicroBatch) -> None:
        """Let a strategy that has changed how the model computes compare it with the original.

        All ranks must call it, with the model in evaluation mode.
        """
        self.needs_proof, context.is_filler = False, True
        micro = self.world.broadcast(micro)

        def differentiable(model: nn.Module, batch: Any) -> Any:
            with torch.enable_grad():
                return method(model, batch)

        def run() -> Any:
            try:
                return self.infer(method, micro, Position(), is_first=False)
            except Failure:  # a loss that takes gradients of its own
                return self.infer(differentiable, micro, Position(), is_first=False)

        self.inspector.keep(list(self.layout.shapes))
        self.strategy.prove(run)

    # What both use

    def reseed(self, *parts: object) -> None:
        """Seed the host's and the device's generators from the run's seed and these values."""
        seed = derive(self.settings.seed, *parts)
        seed_host(seed)
        self.hardware.seed(seed)

    @contextmanager
    def with_sample_seeds(self, micro: MicroBatch, at: Position) -> Iterator[None]:
        rows = micro.rows(at.start)
        bindings.sample_seeds = partial(sample_seeds, self.settings.seed, at.when, rows)
        try:
            yield
        finally:
            bindings.sample_seeds = None

    def uncompiled(self) -> AbstractContextManager[Any]:
        """Other shapes would have compiled blocks compiled again. torch 2.5 cannot avoid it."""
        stance = getattr(torch.compiler, "set_stance", None)
        return stance("force_eager") if self.settings.train.compile and stance else nullcontext()

    def copy_to_device(self, batch: Any) -> Any:
        """For a pass that may change its batch in place, while another pass gets the same one."""
        kind = self.world.device.type  # moving a tensor there copies it anyway
        own = map_tensors(lambda t: t.clone() if t.device.type == kind else t, batch)
        return self.hardware.to_device(own)

    def means_of(self, result: Any, micro: MicroBatch, method: str) -> NamedMeans:
        """Check what the loss `method` has returned for a micro-batch, and name its means."""
        counts: Mapping[str, float] = micro.counts or {}
        means = named_means(result, counts, method)
        self.inspector.make_whole(means, counts or ["loss"])
        if counts and self.inspector.runs_full_checks:
            check_sum(means, counts)
        return means

    def _statistics(self, *, is_filler: bool) -> AbstractContextManager[Any]:
        if not self.syncs_batch_norm:
            return nullcontext()
        return global_statistics(self.world.data, is_filler=is_filler)

    def _kernels(self) -> AbstractContextManager[Any]:
        if self.settings.train.compile:
            return nullcontext()
        return self.hardware.compute_context(self.strategy.precision.compute_dtype)
