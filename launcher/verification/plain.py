"""The plain PyTorch loop that `verify` compares with: one process, torch's own clip and SGD.

It shares the launcher's initial weights and samples, but none of its arithmetic. Each training
starts from a new recipe, with dropout off.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from launcher.base.nested import map_tensors
from launcher.callback import Callback, overrides
from launcher.data.seeding import derive, host_state, sample_seeds, seed_host
from launcher.data.sources import MicroBatch, Source
from launcher.distributed.torch_internals.modules import has_running_statistics, is_batch_norm
from launcher.distributed.world import World
from launcher.framework import FrameworkRecipe, Runtime
from launcher.gathering import answering
from launcher.hardware import Hardware
from launcher.marks import AFTER_STEP, marked, rollout_of
from launcher.model.buffers import Buffers
from launcher.model.building import build_model
from launcher.model.draws import DrawsByRow
from launcher.model.dropout import turn_dropout_off
from launcher.model.modes import modes_of, return_to, start_training
from launcher.model.objective import named_means
from launcher.model.weights import named_tensors, take_initial_values
from launcher.optim.assignment import Assignment, assign
from launcher.precision import Float8Precision
from launcher.records.plan import Plan
from launcher.running import bindings, context, set_position
from launcher.training.exact_means import ClassLosses, Denominators
from launcher.training.frozen_models import FrozenModels
from launcher.training.gather import GatherCache
from launcher.training.rollouts import with_result
from launcher.verification.batches import (
    UNDIVIDED,
    Batch,
    BatchSplit,
    collate_per_micro_batch,
    slice_from_global_batch,
)
from launcher.verification.judgement import FP8, FP32, DtypePair, TrainingResult, Tuning
from launcher.worker.recipes import adopt_generators, begin_recipe, open_sources

Method = Callable[[nn.Module, Any], Any]


@dataclass
class PlainTraining:
    """One run of the plain PyTorch loop, on a newly built recipe. `reference.py` makes several.

    Given a `layout`, it runs the micro-batches of a split run one after another, which is used only
    to explain a difference. `is_split_invariant` removes the allowed ways in which a result depends
    on the split: BatchNorm uses its running statistics, and random draws are those of the global
    batch.
    """

    plan: Plan
    hardware: Hardware
    layout: BatchSplit = UNDIVIDED
    precision: DtypePair = FP32
    is_split_invariant: bool = False
    slices_global_batch: bool = False  # whether to collate before splitting
    scale: float = 2.0**16  # the loss scale under fp16
    is_random: bool = False  # whether the loss has drawn random numbers
    gathering: set[str] = field(default_factory=set)  # the losses that are known to call `gather`

    def __post_init__(self) -> None:
        plan, self.seed = self.plan, self.plan.settings.seed
        self.recipe = begin_recipe(plan)
        self.recipe.prepare()
        self.source, self.held_out = open_sources(
            plan, self.recipe, World(0, 1, self.hardware.device)
        )
        model = build_model(self.recipe, self.seed)
        start_training(model)
        FrozenModels(self.recipe, model, self.seed, World(0, 1, self.hardware.device), shards=False)
        self.rollout = rollout_of(self.recipe)
        values = take_initial_values(self.recipe, model, self.seed, torch.float32)
        tensors = named_tensors(model)
        for name, value in values:
            is_weight = isinstance(tensors[name], nn.Parameter) and value.is_floating_point()
            tensors[name].data = value.float() if is_weight else value
        turn_dropout_off(model)
        self.norms = [m for m in model.modules() if has_running_statistics(m) and m.training]
        for norm in self.norms if self.is_split_invariant else []:
            norm.eval()
        self.phases = assign(self.recipe, model, plan.settings)  # freezes untrained parameters
        self.model = model.to(self.hardware.device)
        if self.precision[0] == FP8:
            Float8Precision().convert_blocks(
                model, list(self.recipe.blocks(model)), self.hardware.device
            )
            self.precision = (torch.bfloat16, self.precision[1])
        self.trained = [name for name, p in model.named_parameters() if p.requires_grad]
        self.average = {
            name: parameter.detach().clone()
            for name, parameter in model.named_parameters()
            if name in self.trained and plan.train.ema is not None
        }
        self.initial = self.state()
        self.callback = Callback()  # the user's callbacks change no weight, so they are left out
        if isinstance(self.recipe, FrameworkRecipe):
            alone = World(0, 1, self.hardware.device)
            self.callback = self.recipe.attach(Runtime(alone, [], False, self._with_weights))
        adopt_generators(self.recipe, model, [self.source, *self.held_out.values()])
        torch.backends.mha.set_fastpath_enabled(self.precision == FP32)  # it ignores autocast

    @torch.no_grad()
    def _with_weights(self, name: str, function: Callable[[], None]) -> None:
        self.seed_pass(self.recipe.step, name)
        function()

    def parameters_of(self, phase: Assignment) -> list[Tensor]:
        return list(map(self.model.get_parameter, phase.parameters))

    def _sgd(self, phase: Assignment, lr: float) -> torch.optim.Optimizer:
        groups = [
            {**group, "params": list(map(self.model.get_parameter, group["params"]))}
            for _, own in phase.optimizers
            for group in own
        ]
        optimizer = torch.optim.SGD(groups, lr)
        for group in optimizer.param_groups:
            group["lr"] *= group.get("lr_scale", 1)
        return optimizer

    def state(self) -> dict[str, Tensor]:
        """Everything that a checkpoint would hold."""
        tensors = dict(self.model.named_parameters()) | Buffers(self.model).persistent()
        tensors |= {f"ema/{name}": tensor for name, tensor in self.average.items()}
        return {name: tensor.detach().to("cpu", copy=True) for name, tensor in tensors.items()}

    def run(self, tuning: Tuning) -> TrainingResult:
        """Train to the end. The result has no metrics yet."""
        stored, norms = self.precision[1], []
        optimizers = [self._sgd(phase, tuning.lr) for phase in self.phases]
        steps, callback = self.plan.train.steps or 0, self.callback
        bindings.recipe = self.recipe
        set_position(0, 0)
        callback.on_train_start()
        batches, epoch = self.batches(steps), 0
        for step in range(1, steps + 1):
            if overrides(callback, "on_epoch_start") and batches[step - 1].epoch > epoch:
                set_position(step - 1, epoch)
                callback.on_epoch_end()
                callback.on_epoch_start()
                batches = self.batches(steps)  # the hooks may have changed the data set
            batch = batches[step - 1]
            epoch = batch.epoch
            set_position(step, epoch)
            callback.on_step_start()
            batch = self.rolled_out(batch, step)
            for _ in range(self.rollout.updates if self.rollout else 1):
                own = [
                    self._update(phase, optimizer, batch, tuning)
                    for phase, optimizer in zip(self.phases, optimizers, strict=True)
                    if step % phase.every == 0
                ]
            norms += own
            if not own or any(map(math.isfinite, own)):
                self._after_step()
            callback.on_step_end({})
        self._round(stored)
        state = self.state()
        state |= {
            n: state[n].to(stored)
            for n, p in self.model.named_parameters()
            if p.is_floating_point()
        }
        return TrainingResult(state, norms, {})

    @torch.no_grad()
    def rolled_out(self, batch: Batch, when: int | str, start: int = 0) -> Batch:
        """The batch that the loss gets. `when` is the step, or "evaluation"."""
        if not (rollout := self.rollout):
            return batch

        def result(micro: MicroBatch) -> MicroBatch:
            with self.pass_context(micro, batch.samples, (when, "rollout"), start):
                return with_result(self.recipe, rollout, micro, self.call(rollout.method, micro))

        self._round(self.precision[1])
        modes = modes_of(self.model)
        self.model.eval()
        ranks = [list(map(result, rank)) for rank in batch.ranks]
        return_to(self.model, modes)
        return batch._replace(ranks=ranks)

    def _update(
        self, phase: Assignment, optimizer: torch.optim.Optimizer, batch: Batch, tuning: Tuning
    ) -> float:
        """Step once, at a loss scale that does not overflow. Returns the gradient's norm."""
        compute, stored = self.precision
        self._round(stored)
        while True:
            before, scale = self._snapshot(), self.scale if compute == torch.float16 else 1.0
            self.backward(phase, batch, scale)
            norm = float(nn.utils.clip_grad_norm_(self.parameters_of(phase), tuning.clip_norm))
            if math.isfinite(norm):
                optimizer.step()
                return norm
            before()
            if scale == 1.0:
                return norm
            self.scale /= 2

    @torch.no_grad()
    def _after_step(self) -> None:
        for name in marked(type(self.recipe), AFTER_STEP):
            self._with_weights(name, partial(getattr(self.recipe, name), self.model))
        decay = self.plan.train.ema or 0.0
        for name, average in self.average.items():
            average.mul_(decay).add_(self.model.get_parameter(name), alpha=1 - decay)

    def backward(
        self, phase: Assignment, batch: Batch, scale: float = 1.0, size: int | None = None
    ) -> float:
        """Leave the step's unscaled gradient in the model, and return its loss."""
        shares = shares_of([micro for micro in batch.micros if micro.weight])
        when = (self.recipe.step, *filter(None, [phase.name]))
        call, rows = self.make_loss_caller(phase.loss, batch, size or batch.samples, when)
        # Every rank starts from the same state. As in a run, the final state is that of the first
        # rank with the most micro-batches, so that rank runs last.
        source_rank = max(batch.ranks, key=len)
        restore = self._snapshot() if len(batch.ranks) > 1 or self.gathering else _do_nothing
        # BatchNorm's running statistics go on from each micro-batch to the next, across the ranks.
        chains = self.plan.train.sync_batch_norm and self.layout.micro_batch_size is not None
        running = [
            buffer for norm in self.norms if is_batch_norm(norm) for buffer in norm.buffers()
        ]

        def passes() -> float:
            loss = 0.0
            self.model.zero_grad()
            restore()
            for rank in sorted(batch.ranks, key=lambda rank: rank is source_rank and not chains):
                restore(running if chains else ())
                for micro in (micro for micro in rank if micro.weight):
                    own = shares(micro)
                    with call(micro, own.get("loss", 1.0)) as result:
                        means = named_means(result, micro.counts or (), phase.name or "loss")
                        if terms := [means[n].float() * own[n] for n in own if n in means]:
                            (share := sum(terms[1:], terms[0])).mul(scale).backward()
                            loss += share.item()
            return loss

        loss = passes()
        if rows.needs_second_round(self.precision[0]):
            passes()
        for parameter in self.model.parameters():
            if parameter.grad is not None:
                parameter.grad /= scale
        return loss

    def make_loss_caller(
        self, method: Method, batch: Batch, size: int, when: tuple[object, ...], start: int = 0
    ) -> tuple[Callable[[MicroBatch, float], AbstractContextManager[Any]], GatherCache]:
        """Return a context manager that calls `method` on a micro-batch, and the batch's cache.

        The context manager takes the micro-batch and its share of the batch, and yields the loss.
        The `GatherCache` serves the loss's calls of `gather`. In an undivided batch, `gather`
        returns its arguments, as it does outside a run.
        """
        micros, name = [m for m in batch.micros if m.weight], getattr(method, "__name__", "loss")
        rows = GatherCache(World(0, 1, self.hardware.device), batch.samples, is_one_pass=False)
        is_divided = len(batch.micros) > 1 and name in self.gathering

        def note(given: tuple[Any, ...]) -> tuple[Any, ...]:
            self.gathering.add(name)
            return given

        @contextmanager
        def call(micro: MicroBatch, share: float) -> Iterator[Any]:
            run = partial(self.call, rescale(method, micro), micro)
            with self.pass_context(micro, size, when, start), answering(note):
                yield rows.call(run, micro, share) if is_divided else run()

        def collect(micro: MicroBatch) -> None:
            with torch.no_grad(), call(micro, 1.0):
                pass

        restore = self._snapshot() if len(batch.micros) > 1 else _do_nothing
        rescale: Callable[[Method, MicroBatch], Method] = lambda loss, _: loss  # noqa: E731
        if is_divided:
            rows.collect(micros, collect)
        elif len(micros) > 1 and self.plan.train.exact_means and not micros[0].counts:
            # As in a run, torch's classification losses are means over the whole batch.
            weight, alone = sum(m.weight for m in micros), World(0, 1, self.hardware.device)
            denominators = Denominators(ClassLosses(is_on=True), alone, weight)
            rescale, was_filler, context.is_filler = denominators.counting, context.is_filler, True
            with suppress(RuntimeError):  # a loss that takes gradients of its own
                list(map(collect, micros))
            denominators.learn(after_failure=False)
            rescale, context.is_filler = denominators.rescaling, was_filler
        restore()
        return call, rows

    def batches(self, steps: int) -> list[Batch]:
        """Each rank's micro-batches, for each of the first steps."""
        return self.load(self.source, steps)

    def load(self, source: Source, count: int) -> list[Batch]:
        return (slice_from_global_batch if self.slices_global_batch else collate_per_micro_batch)(
            source, self.layout, count
        )

    def first_gradients(self, phase: Assignment) -> list[Tensor]:
        """Return each micro-batch's own gradient in the first step, flattened and subsampled."""
        gradients, batch = [], self.rolled_out(self.batches(1)[0], self.recipe.step)
        for micro in (micro for micro in batch.micros if micro.weight):
            self.backward(phase, Batch([[micro]]), size=batch.samples)
            grads = [p.grad if p.grad is not None else 0 * p for p in self.parameters_of(phase)]
            thinned = [grad.detach().flatten()[:: 1 + grad.numel() // 1000] for grad in grads]
            gradients.append(torch.cat(thinned).to("cpu", torch.float64))
        return gradients

    def changed(self) -> list[str]:
        """The tensors that differ from their initial values."""
        state = self.state()
        return [
            n for n in state if n not in self.initial or not torch.equal(state[n], self.initial[n])
        ]

    @contextmanager
    def pass_context(
        self, micro: MicroBatch, size: int, when: tuple[object, ...], start: int = 0
    ) -> Iterator[None]:
        """Seed a forward pass as a run does, and note whether it draws random numbers."""
        self.seed_pass(when[0], start + (0 if self.is_split_invariant else micro.offset), *when[1:])
        rows, before = range(micro.offset, micro.offset + micro.samples), self._generators()
        bindings.sample_seeds = partial(sample_seeds, self.seed, when[0], micro.rows(start))
        with (
            self.hardware.compute_context(self.precision[0]),
            DrawsByRow(rows, size) if self.is_split_invariant else nullcontext(),
        ):
            yield
        self.is_random |= self._generators() != before

    def seed_pass(self, *parts: object) -> None:
        seed_host(seed := derive(self.seed, *parts))
        self.hardware.seed(seed)

    def _generators(self) -> Any:
        device = self.hardware.device
        on_device = device.type == "cuda" and torch.cuda.get_rng_state(device).tolist()
        return host_state(), on_device

    def call(self, method: Method, micro: MicroBatch) -> Any:
        dtype, batch = self.precision[0], map_tensors(Tensor.clone, micro.batch)
        with torch.autocast(self.hardware.device_type, dtype, enabled=dtype != torch.float32):
            return method(self.model, self.hardware.to_device(batch))

    def _snapshot(self) -> Callable[..., None]:
        """Copy the parameters and buffers, and return a function that restores them."""
        kept = {name: tensor.detach().clone() for name, tensor in named_tensors(self.model).items()}

        def restore(apart_from: Iterable[Tensor] = ()) -> None:
            spared = set(map(id, apart_from))
            for name, tensor in named_tensors(self.model).items():
                if name in kept and id(tensor) not in spared:
                    tensor.data = kept[name].clone()

        return restore

    def _round(self, dtype: torch.dtype) -> None:
        for parameter in self.model.parameters():
            if parameter.is_floating_point():
                parameter.data = parameter.data.to(dtype).float()


def _do_nothing(*_: object) -> None:
    pass


def shares_of(micros: list[MicroBatch]) -> Callable[[MicroBatch], dict[str, float]]:
    """Return a function that gives a micro-batch's share of the batch, for each loss term."""

    def counts(micro: MicroBatch) -> Mapping[str, float]:
        return micro.counts or {"loss": micro.weight}

    return lambda micro: {
        name: count / sum(counts(each).get(name, 0.0) for each in micros)
        for name, count in counts(micro).items()
        if count
    }
