"""The `ColossalAI` and `Gemini` strategies. Whatever needs the engine itself is in internals.py."""

import importlib
import math
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from launcher.base.errors import Refusal
from launcher.base.libraries import installed_version
from launcher.distributed.shard import Shard
from launcher.distributed.torch_internals.autograd import accumulation_hooks, gradient_hooks
from launcher.records.plan import Plan
from launcher.strategies.base import Clip, Setup
from launcher.strategies.capabilities import ZERO_STAGES, Capabilities, Feature, untraceable_hooks
from launcher.strategies.colossalai.precision import ColossalAIPrecision
from launcher.strategies.engine import (
    ENGINE_DEVICES,
    EngineStrategy,
    frozen_master_shards,
    notice_bf16_accumulation,
)
from launcher.strategies.footprint import Footprint, ModelSizes
from launcher.strategies.gradients import sum_of_squares
from launcher.values import Count

if TYPE_CHECKING:
    from launcher.strategies.colossalai.internals import BoosterEngine

_VERSION = "0.5.0"
_BUCKET = 12 << 20  # the engine's default bucket size, in elements
_NO_HALF_WEIGHTS: dict[Feature, str] = {
    "half weights": "it always keeps fp32 master weights.\n"
    "Use precision=16 or precision=bf16, or strategy=fsdp."
}


class _BoosterStrategy(EngineStrategy):
    """What the Booster's ZeRO and Gemini plugins have in common."""

    engine_precision: ColossalAIPrecision

    def __init__(self, offload: bool = False, **plugins: Any) -> None:
        super().__init__(**plugins)
        self.offload = offload

    def check(self, plan: Plan) -> None:
        version, lacking = installed_version("colossalai"), not installed_version("einops")
        if version != _VERSION or lacking:
            found = "einops is not" if version == _VERSION else f"{version or 'none'} is"
            raise Refusal(
                f"{plan.choice('strategy')} needs colossalai {_VERSION} and einops, and {found} "
                f"installed.\nRun: pip install --no-deps colossalai=={_VERSION} einops\n"
                "Without --no-deps, pip would replace your torch with 2.5.1."
            )
        super().check(plan)

    @property
    def working_dtype(self) -> torch.dtype:
        return self.precision.compute_dtype

    def import_engine(self) -> None:
        importlib.import_module("launcher.strategies.colossalai.internals")

    def boost(self, job: Setup, optimizer: Optimizer) -> "BoosterEngine":
        """Put the model and the optimizer into a Booster with this strategy's plugin."""
        raise NotImplementedError

    def wrap(self, job: Setup) -> tuple[nn.Module, Optimizer]:
        self._frozen = frozen_master_shards(job)
        optimizer = job.make_optimizer(job.parameters)
        self._engine = self.boost(job, optimizer)
        return self._engine.module, optimizer

    def backward(self, loss: Tensor, last: bool) -> None:
        with self._unused_tracker.backward(loss, self._trainable) as unused_names:
            self._engine.begin_backward(unused_names)
            self.engine_precision.backward(self._engine.booster, loss, self._engine.optimizer)

    def gradients(self) -> list[Tensor]:
        return self._engine.gradients()

    def grad_norm(self) -> float:
        squares = sum_of_squares(self.gradients(), self.world.device)
        return math.sqrt(self.coalesced.send(squares, is_part=True))

    def step(self, clip: Clip) -> float:
        # The engine's clip_grad_by_norm does not clip, and under bf16 it does not look for NaN.
        clip, norm = self.sparing_unreached(clip), self.grad_norm()
        if math.isfinite(norm):
            self._engine.step(lambda: clip(self.optimizer, norm))
        self._engine.clear()
        return norm

    def discard_gradients(self) -> None:
        self._engine.clear()

    def shards(self) -> list[Shard]:
        return [*self._engine.masters(), *self._frozen]

    def working_shards(self) -> list[Shard]:
        return self._engine.working_copies()


class ColossalAI(_BoosterStrategy):
    """ColossalAI's ZeRO: stage 1 shards the optimizer's state, and stage 2 the gradients too."""

    def __init__(self, stage: Literal[1, 2] = 2, **options: Any) -> None:
        super().__init__(**options)
        self.stage = stage

    @property
    def capabilities(self) -> Capabilities:
        return Capabilities(ZERO_STAGES[self.stage], ENGINE_DEVICES, cannot=_NO_HALF_WEIGHTS)

    def boost(self, job: Setup, optimizer: Optimizer) -> "BoosterEngine":
        from launcher.strategies.colossalai.internals import ZeroEngine

        arguments = self.engine_precision.plugin_arguments()
        return ZeroEngine(job, optimizer, stage=self.stage, cpu_offload=self.offload, **arguments)

    def footprint(self, plan: Plan, sizes: ModelSizes) -> Footprint:
        ranks, itemsize, count = plan.world_size, self.working_dtype.itemsize, sum(sizes.trainable)
        accumulates, largest = plan.train.may_accumulate(ranks), max(sizes.trainable)
        gradient_itemsize = 4 if accumulates else itemsize
        gradients = count * gradient_itemsize / (ranks if self.stage == 2 else 1)
        # A bucket's gradients are copied into one message. Stage 1 goes on to keep the originals.
        bucket = max(min(_BUCKET, count), largest) * itemsize
        in_pass = bucket * (2 + 1 / ranks if self.stage == 2 else 1 + accumulates)
        # New weights are gathered in buckets of that size from each rank, after up to two copies.
        gathering = itemsize * (
            min(_BUCKET, count / ranks) * (ranks + 1 + (itemsize < 4)) + largest
        )
        in_fp32 = 4 * count / ranks * (gradient_itemsize < 4)
        return Footprint(gradients, accumulates, 0, in_pass, max(gathering, in_fp32))


class Gemini(_BoosterStrategy):
    """ColossalAI's Gemini: shards the weights too, in chunks of at least `chunk_size` elements."""

    def __init__(self, chunk_size: Count | None = None, **options: Any) -> None:
        super().__init__(**options)
        self.chunk_size = chunk_size

    @property
    def capabilities(self) -> Capabilities:
        cannot: dict[Feature, str] = {
            "fp32": "Gemini keeps its working weights in half precision.\n"
            "Use precision=16 or precision=bf16, or strategy=colossalai.",
            **_NO_HALF_WEIGHTS,
            "compile": untraceable_hooks("strategy=colossalai"),
            "fp8": "Gemini frees weights that torchao still reads.\nUse strategy=fsdp.",
            "phases": "Gemini needs a gradient for every parameter in every pass.\n"
            "Use strategy=colossalai or strategy=fsdp.",
        }
        return Capabilities(ZERO_STAGES[3], ENGINE_DEVICES, cannot=cannot)

    def check(self, plan: Plan) -> None:
        super().check(plan)
        if self.precision.compute_dtype == torch.bfloat16:
            notice_bf16_accumulation(plan, "strategy=colossalai")

    def boost(self, job: Setup, optimizer: Optimizer) -> "BoosterEngine":
        from launcher.strategies.colossalai.internals import GeminiEngine

        sizes = [p.numel() for p in job.parameters.values() if p.requires_grad]
        size = self._choose_chunk_size(sizes)
        arguments = self.engine_precision.plugin_arguments()
        engine = GeminiEngine(job, optimizer, self.working_dtype, size, self.offload, **arguments)
        self._copies, self._frozen_shards = engine.guard.copies, engine.frozen
        self._gradient_hooks_at_setup = {
            name: len(gradient_hooks(p)) for name, p in self._trainable.items()
        }
        return engine

    def _choose_chunk_size(self, sizes: list[int]) -> int:
        # Gemini's own choice, 32 M elements, would hold a small model in one chunk.
        least = max(*sizes, self.chunk_size or min(sum(sizes) // 8, 1 << 25))
        candidates = range(least, 2 * least, -(-least // 256))
        return min(candidates, key=partial(_allocated_elements, sizes))

    def footprint(self, plan: Plan, sizes: ModelSizes) -> Footprint:
        itemsize, chunk = self.working_dtype.itemsize, self._choose_chunk_size(sizes.trainable)
        share = _allocated_elements(sizes.trainable, chunk) / plan.world_size
        # One chunk is gathered, as is the weight in use. The same goes for their gradients.
        weights = itemsize * (chunk + max(sizes.parameters))
        gradients = itemsize * (chunk + max(sizes.trainable))
        return Footprint(share * itemsize, True, weights, weights + gradients, in_step=chunk)

    def micro_batch_context(self, last: bool) -> AbstractContextManager[Any]:
        self.settle()
        return super().micro_batch_context(last)

    def evaluate(self, call: Callable[[nn.Module], None]) -> None:
        self.settle()
        super().evaluate(call)

    def step(self, clip: Clip) -> float:
        self.settle()
        self._frozen_shards.compare_order(self.coalesced)
        return super().step(clip)

    def settle(self) -> None:
        self._copies.clear()
        self._frozen_shards.release_all()

    def visible_parameters(self) -> Iterable[tuple[str, Tensor]]:
        return [*self.parameters.items(), *self._copies]

    def lost_hooks(self) -> list[str]:
        # The engine's hook takes the gradient, and passes on a tensor that has no memory.
        return [
            name
            for name, parameter in self._trainable.items()
            if accumulation_hooks(parameter)
            or len(gradient_hooks(parameter)) > self._gradient_hooks_at_setup[name]
        ]

    def is_at_rest(self, tensor: Tensor) -> bool:
        return self._engine.is_released(tensor)


def _allocated_elements(sizes: list[int], chunk: int) -> int:
    """Gemini starts a chunk whenever the next parameter does not fit, and allocates each whole."""
    chunks, room = 0, 0
    for size in sizes:
        if size > room:
            chunks, room = chunks + 1, chunk
        room -= size
    return chunks * chunk
