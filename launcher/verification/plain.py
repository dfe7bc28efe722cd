"""The plain PyTorch loop that `verify` compares with: one process, torch's own clip and SGD.

It takes the launcher's initial weights, micro-batches and seeds, and none of its arithmetic.
"""

import itertools
import math
import pickle
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from launcher.base.errors import Failure
from launcher.data.seeding import derive, seed_host
from launcher.data.sources import MicroBatch
from launcher.distributed.place import Place
from launcher.distributed.world import World
from launcher.hardware import Hardware
from launcher.model.building import build_model
from launcher.model.objective import named_means
from launcher.model.weights import named_tensors, take_initial_values
from launcher.runs.entering import enter
from launcher.runs.plan import Plan
from launcher.strategies.assembly import assemble
from launcher.targets import Target
from launcher.training.optimizer import OptimizerFactory
from launcher.training.recipes import build_recipe, open_sources
from launcher.verification.judgement import Baseline, Pair, Trace, Tuning, distance

_LOSS_FALL = 0.05  # of the loss, in one step, to first order
_LONGEST_STEP = 0.02  # of the weights' norm
_HEADROOM = 8  # between the loss scale that the jobs get and the one that overflowed


def baseline(plan: Plan, precisions: set[Pair]) -> bytes:
    """Train in fp32, and at each of `precisions`. Gives a pickled `Baseline`."""
    enter(plan)
    hardware = assemble(plan)[1].hardware
    with hardware.activate(Place("verify")):
        loop = _PlainLoop(plan, hardware)
        tuning = loop.tune()
        exact = loop.train(tuning, torch.float32, torch.float32)
        own = {p: distance(loop.train(tuning, *p), exact, loop.initial) for p in precisions}
    tuning = replace(tuning, scale=loop.scale / _HEADROOM)
    # As bytes: between processes, torch would send each tensor through shared memory.
    return pickle.dumps(Baseline(tuning, loop.initial, exact, own))


@dataclass
class _PlainLoop:
    plan: Plan
    hardware: Hardware
    scale: float = 2.0**16  # of fp16's loss

    def __post_init__(self) -> None:
        plan, self.seed = self.plan, self.plan.settings.seed
        self.recipe = build_recipe(plan.settings)
        self.recipe.prepare()
        worlds = [World(r, plan.world_size, self.hardware.device) for r in range(plan.world_size)]
        self.sources = [open_sources(plan, self.recipe, world)[0] for world in worlds]
        model, _ = self._build(lr=0.0)
        self.initial = _trained(model)

    def _build(self, lr: float) -> tuple[nn.Module, torch.optim.Optimizer]:
        model = build_model(self.recipe, self.seed)
        values = take_initial_values(self.recipe, model, self.seed, torch.float32)
        tensors = named_tensors(model)
        for name, value in values:
            is_weight = isinstance(tensors[name], nn.Parameter) and value.is_floating_point()
            tensors[name].data = value.float() if is_weight else value
        if not model.training:
            model.train()
        sgd = Target(node={"_target_": "torch.optim.SGD", "lr": lr})
        make_optimizer = OptimizerFactory(self.recipe, model, sgd, False)
        return model.to(self.hardware.device), make_optimizer(dict(model.named_parameters()))

    def tune(self) -> Tuning:
        """Steps that are all clipped, long enough to measure and too short to turn chaotic."""
        model, _ = self._build(lr=0.0)
        loss = self._backward(model, 1, torch.float32, 1.0)
        norm = float(nn.utils.clip_grad_norm_(model.parameters(), math.inf))
        if not 0 < norm < math.inf:
            raise Failure(
                f"in plain PyTorch at fp32, the first step's gradient has norm {norm}.\n"
                "Check the recipe's data and loss."
            )
        size = math.hypot(*(float(weight.norm()) for weight in self.initial.values()))
        step = min(filter(None, (_LOSS_FALL * abs(loss) / norm, _LONGEST_STEP * size)), default=1.0)
        return Tuning(lr=step / (norm / 4), clip_norm=norm / 4, scale=self.scale)

    def train(self, tuning: Tuning, compute: torch.dtype, stored: torch.dtype) -> Trace:
        model, optimizer = self._build(tuning.lr)
        norms = []
        for step in range(1, (self.plan.train.steps or 0) + 1):
            _round(model, stored)
            while True:
                scale = self.scale if compute == torch.float16 else 1.0
                self._backward(model, step, compute, scale)
                norm = float(nn.utils.clip_grad_norm_(model.parameters(), tuning.clip_norm))
                if math.isfinite(norm) or scale == 1.0:
                    break
                self.scale /= 2
            if math.isfinite(norm):
                optimizer.step()
            norms.append(norm)
        _round(model, stored)
        return Trace(_trained(model, stored), norms)

    def _backward(self, model: nn.Module, step: int, dtype: torch.dtype, scale: float) -> float:
        """Leave the step's unscaled gradient in the model, and return its loss."""
        ranks = self._micro_batches(step)
        total, loss = sum(micro.weight for rank in ranks for micro in rank), 0.0
        model.zero_grad()
        before = {name: buffer.detach().clone() for name, buffer in model.named_buffers()}
        # Each rank starts from the same buffers, and those of the first busiest rank are kept.
        busiest = max(ranks, key=len)
        for rank in sorted(ranks, key=lambda rank: rank is busiest):
            for name, buffer in model.named_buffers():
                buffer.detach().copy_(before[name])
            for micro in rank:
                seed_host(seed := derive(self.seed, step, micro.offset))
                self.hardware.seed(seed)
                with self.hardware.compute_context(dtype):
                    with torch.autocast(self.hardware.device_type, dtype, dtype != torch.float32):
                        result = self.recipe.loss(model, self.hardware.to_device(micro.batch))
                    share = named_means(result)["loss"].float() * (micro.weight / total)
                    (share * scale).backward()
                loss += share.item()
        for parameter in model.parameters():
            if parameter.grad is not None:
                parameter.grad /= scale
        return loss

    def _micro_batches(self, step: int) -> list[list[MicroBatch]]:
        self.recipe.step = step
        shares = (source.batches(source.start, epochs=None) for source in self.sources)
        return [
            [m for m in next(itertools.islice(rank, step - 1, None)).micro_batches if m.weight]
            for rank in shares
        ]


def _trained(model: nn.Module, dtype: torch.dtype = torch.float32) -> dict[str, Tensor]:
    named = model.named_parameters()
    return {name: p.detach().to("cpu", dtype, copy=True) for name, p in named if p.requires_grad}


def _round(model: nn.Module, dtype: torch.dtype) -> None:
    for parameter in model.parameters():
        if parameter.is_floating_point():
            parameter.data = parameter.data.to(dtype).float()
