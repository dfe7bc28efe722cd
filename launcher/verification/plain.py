"""The plain PyTorch loop that `verify` compares with: one process, torch's own clip and SGD.

It takes the launcher's initial weights and samples, and none of its arithmetic. Each training
starts from a new recipe, with dropout off.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from launcher.base.nested import map_tensors, tensors_in
from launcher.data.seeding import derive, host_state, seed_host
from launcher.data.sources import MicroBatch, Source
from launcher.distributed.torch_internals import has_running_statistics
from launcher.distributed.world import World
from launcher.hardware import Hardware
from launcher.model.buffers import Buffers
from launcher.model.building import build_model
from launcher.model.dropout import turn_dropout_off
from launcher.model.modes import start_training
from launcher.model.objective import named_means
from launcher.model.weights import named_tensors, take_initial_values
from launcher.recipe import defines
from launcher.runs.plan import Plan
from launcher.targets import Target
from launcher.training.optimizer import OptimizerFactory
from launcher.training.recipes import build_recipe, open_sources
from launcher.verification.batches import UNDIVIDED, Layout, Ranks, collated_apart, cut_from_whole
from launcher.verification.draws import DrawsByRow
from launcher.verification.judgement import FP32, Pair, Trace, Tuning


@dataclass
class PlainTraining:
    """One training of a new recipe.

    Given a `layout`, it runs the micro-batches of a split run one after another. That is used only
    to explain a difference. With `neutral`, the dependences on the split that are allowed are
    taken out: BatchNorm uses its running statistics, and random draws are those of the whole batch.
    """

    plan: Plan
    hardware: Hardware
    layout: Layout = UNDIVIDED
    precision: Pair = FP32
    neutral: bool = False
    from_whole: bool = False  # whether micro-batches are cut from the collated whole batch
    scale: float = 2.0**16  # of fp16's loss
    is_random: bool = False  # whether the loss has drawn random numbers

    def __post_init__(self) -> None:
        plan, self.seed = self.plan, self.plan.settings.seed
        self.recipe = build_recipe(plan.settings)
        self.recipe.prepare()
        self.source, self.held_out = open_sources(
            plan, self.recipe, World(0, 1, self.hardware.device)
        )
        model = build_model(self.recipe, self.seed)
        start_training(model)
        values = take_initial_values(self.recipe, model, self.seed, torch.float32)
        tensors = named_tensors(model)
        for name, value in values:
            is_weight = isinstance(tensors[name], nn.Parameter) and value.is_floating_point()
            tensors[name].data = value.float() if is_weight else value
        turn_dropout_off(model)
        self.norms = [m for m in model.modules() if has_running_statistics(m) and m.training]
        for norm in self.norms if self.neutral else []:
            norm.eval()
        self._sgd(model, lr=0.0)  # which freezes what is in no parameter group
        self.model = model.to(self.hardware.device)
        self.trained = [name for name, p in model.named_parameters() if p.requires_grad]
        self.initial = self.state()
        torch.backends.mha.set_fastpath_enabled(self.precision == FP32)  # it ignores autocast

    def _sgd(self, model: nn.Module, lr: float) -> torch.optim.Optimizer:
        target = Target(node={"_target_": "torch.optim.SGD", "lr": lr})
        groups = OptimizerFactory(self.recipe, model, target, fuse=False)
        optimizer = groups(dict(model.named_parameters()))
        for group, factor in zip(optimizer.param_groups, groups.lr_scales, strict=True):
            group["lr"] *= factor
        return optimizer

    def state(self) -> dict[str, Tensor]:
        """Everything that a checkpoint would hold."""
        parameters, buffers = dict(self.model.named_parameters()), Buffers(self.model).persistent()
        return {n: t.detach().to("cpu", copy=True) for n, t in {**parameters, **buffers}.items()}

    def run(self, tuning: Tuning) -> Trace:
        compute, stored = self.precision
        optimizer, norms = self._sgd(self.model, tuning.lr), []
        for step, ranks in enumerate(self.batches(self.plan.train.steps or 0), start=1):
            self.recipe.step = step
            self._round(stored)
            while True:
                before, scale = self._keep(), self.scale if compute == torch.float16 else 1.0
                self.backward(ranks, scale)
                norm = float(nn.utils.clip_grad_norm_(self.model.parameters(), tuning.clip_norm))
                if math.isfinite(norm):
                    optimizer.step()
                    break
                before()
                if scale == 1.0:
                    break
                self.scale /= 2
            norms.append(norm)
        self._round(stored)
        state = self.state()
        state |= {
            n: state[n].to(stored)
            for n, p in self.model.named_parameters()
            if p.is_floating_point()
        }
        return Trace(state, norms, self._evaluate() if self.held_out else {})

    def backward(self, ranks: Ranks, scale: float = 1.0, size: int | None = None) -> float:
        """Leave the step's unscaled gradient in the model, and return its loss."""
        total, loss = sum(micro.weight for rank in ranks for micro in rank), 0.0
        size = size or sum(micro.samples for rank in ranks for micro in rank)
        self.model.zero_grad()
        # Each rank starts from the same state, and that of the first busiest rank is kept.
        busiest, put_back = max(ranks, key=len), self._keep() if len(ranks) > 1 else lambda: None
        for rank in sorted(ranks, key=lambda rank: rank is busiest):
            put_back()
            for micro in (micro for micro in rank if micro.weight):
                with self._computing(micro, size, self.recipe.step):
                    mean = self._call(self.recipe.loss, micro)
                    share = named_means(mean)["loss"].float() * (micro.weight / total)
                    (share * scale).backward()
                loss += share.item()
        for parameter in self.model.parameters():
            if parameter.grad is not None:
                parameter.grad /= scale
        return loss

    @torch.no_grad()
    def _evaluate(self) -> dict[str, float]:
        assert self.held_out and self.plan.trial
        self.model.eval()
        sums: dict[str, tuple[float, float]] = {}
        rows, start = [], 0
        for ranks in self._load(self.held_out, self.plan.trial.eval_batches):
            micros = sorted((micro for rank in ranks for micro in rank), key=lambda m: m.offset)
            size = sum(micro.samples for micro in micros)
            for micro in micros:
                with self._computing(micro, size, "evaluation", start):
                    means = named_means(self._call(self.recipe.loss, micro)) if micro.weight else {}
                for name, mean in means.items():
                    total, weight = sums.get(name, (0.0, 0.0))
                    sums[name] = (total + mean.item() * micro.weight, weight + micro.weight)
                if defines(self.recipe, "score"):
                    with self._computing(micro, size, "evaluation", start):
                        rows.append(self._call(self.recipe.predict, micro))
            start += size
        metrics = {name: total / weight for name, (total, weight) in sums.items()}
        if rows:
            columns = zip(*map(tensors_in, rows), strict=True)
            joined = map_tensors(lambda _: _on_host(torch.cat(next(columns))), rows[0])
            metrics |= {name: float(value) for name, value in self.recipe.score(joined).items()}
        return {f"eval_{name}": value for name, value in metrics.items()}

    def batches(self, steps: int) -> list[Ranks]:
        """Each rank's micro-batches, for each of the first steps."""
        return self._load(self.source, steps)

    def _load(self, source: Source, count: int) -> list[Ranks]:
        return (cut_from_whole if self.from_whole else collated_apart)(source, self.layout, count)

    def first_gradients(self) -> list[Tensor]:
        """The gradient of each micro-batch of the first step by itself, flat and thinned out."""
        gradients = []
        micros = [micro for rank in self.batches(1)[0] for micro in rank]
        for micro in (micro for micro in micros if micro.weight):
            self.backward([[micro]], size=sum(micro.samples for micro in micros))
            grads = [
                p.grad if p.grad is not None else 0 * p
                for p in self.model.parameters()
                if p.requires_grad
            ]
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
    def _computing(
        self, micro: MicroBatch, size: int, when: object, start: int = 0
    ) -> Iterator[None]:
        seed_host(seed := derive(self.seed, when, start + (0 if self.neutral else micro.offset)))
        self.hardware.seed(seed)
        rows, before = range(micro.offset, micro.offset + micro.samples), self._generators()
        with (
            self.hardware.compute_context(self.precision[0]),
            DrawsByRow(rows, size) if self.neutral else nullcontext(),
        ):
            yield
        self.is_random |= self._generators() != before

    def _generators(self) -> Any:
        device = self.hardware.device
        on_device = device.type == "cuda" and torch.cuda.get_rng_state(device).tolist()
        return host_state(), on_device

    def _call(self, method: Callable[[nn.Module, Any], Any], micro: MicroBatch) -> Any:
        dtype, batch = self.precision[0], map_tensors(Tensor.clone, micro.batch)
        with torch.autocast(self.hardware.device_type, dtype, enabled=dtype != torch.float32):
            return method(self.model, self.hardware.to_device(batch))

    def _keep(self) -> Callable[[], None]:
        """The result puts the parameters and buffers back as they are now."""
        kept = {name: tensor.detach().clone() for name, tensor in named_tensors(self.model).items()}

        def put_back() -> None:
            for name, tensor in named_tensors(self.model).items():
                if name in kept:
                    tensor.data = kept[name].clone()

        return put_back

    def _round(self, dtype: torch.dtype) -> None:
        for parameter in self.model.parameters():
            if parameter.is_floating_point():
                parameter.data = parameter.data.to(dtype).float()


def _on_host(rows: Tensor) -> Tensor:
    return rows.to("cpu", torch.float32 if rows.dtype in (torch.float16, torch.bfloat16) else None)
