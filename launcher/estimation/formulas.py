"""Figures for what cannot be traced: an engine's shards, or a step that depends on values."""

from dataclasses import dataclass

import torch
from torch import nn

from launcher.base.nested import flat_tensors
from launcher.data.sources import MicroBatch
from launcher.estimation.inputs import TraceInputs
from launcher.estimation.tracker import MemoryTracker
from launcher.model.building import build_model
from launcher.optim.assignment import marked_hooks
from launcher.runs.plan import Plan
from launcher.strategies import Strategy
from launcher.strategies.footprint import Footprint, ModelSizes

ADAM_STATE = 2.0  # numbers for each parameter


@dataclass(frozen=True)
class ParameterCounts:
    """A model's sizes, in elements."""

    sizes: ModelSizes
    widths: int  # of the inputs and outputs of all matrices together
    built_bytes: int
    after_step: int  # the most that one `@after_step` method is given whole

    @property
    def parameters(self) -> int:
        return sum(self.sizes.parameters)

    @property
    def trainable(self) -> int:
        return sum(self.sizes.trainable)

    @property
    def gathered(self) -> int:
        """What FSDP holds whole at once: two blocks, and all that is in none."""
        blocks = self.sizes.blocks
        return max(0, self.parameters - sum(blocks)) + 2 * max(blocks, default=0)

    @classmethod
    def of(cls, inputs: TraceInputs, seed: int) -> "ParameterCounts":
        inputs.use_fake_weights()
        with MemoryTracker().tracing():
            model = build_model(inputs.recipe, seed)
            sizes = ModelSizes.of(model, inputs.recipe.blocks(model))
        lookups = {id(m.weight) for m in model.modules() if isinstance(m, nn.Embedding)}
        matrices = [p for p in model.parameters() if p.ndim > 1 and id(p) not in lookups]
        widths = sum(p.shape[-1] + p.shape[-2] for p in matrices)
        given = marked_hooks(inputs.recipe, model).values()
        after_step = max(
            (sum(model.get_parameter(n).numel() for n in names) for names in given), default=0
        )
        return cls(sizes, widths, inputs.built_bytes, after_step)


def zero_memory(
    counts: ParameterCounts, plan: Plan, strategy: Strategy, state: float, on_gpu: bool
) -> dict[str, int]:
    """The bytes of a rank's weights, gradients and optimizer, as the ZeRO paper counts them.

    `state` is how many numbers the optimizer keeps for each parameter.
    """
    shards, ranks = strategy.capabilities.shards, plan.world_size
    if getattr(strategy, "hybrid", False):
        ranks = plan.devices
    working, master = strategy.working_dtype.itemsize, strategy.master_dtype.itemsize
    weights: float = counts.parameters * working
    gradients: float = counts.trainable * working
    if "weights" in shards:
        weights /= ranks
        if not strategy.footprint(plan, counts.sizes):  # which counts them among its buffers
            weights += counts.gathered * strategy.precision.compute_dtype.itemsize
    if "gradients" in shards:
        gradients = counts.trainable * master / ranks
        if on_gpu and plan.settings.strategy.offload:
            gradients = 0
    elif not shards and ranks > 1 and plan.train.may_accumulate(ranks):
        gradients *= 2  # DDP's buckets, and the sum that is on its way there
    stepped = counts.trainable * master / (ranks if "state" in shards else 1)
    if on_gpu and plan.settings.strategy.offload:
        stepped = 0
    # Where the weights are sharded and in full precision, the optimizer steps those themselves.
    has_own_masters = "state" in shards and ("weights" not in shards or working != master)
    parts = {
        "weights": weights + stepped * has_own_masters,
        "gradients": gradients,
        "optimizer": stepped * state,
    }
    return {part: round(size) for part, size in parts.items()}


def with_engine_buffers(
    parts: dict[str, int], engine: Footprint, counts: ParameterCounts
) -> tuple[dict[str, int], dict[str, int]]:
    """The most that each part takes, and what it takes at the peak, with an engine's buffers."""
    gradients, start, end, step = map(round, (engine.gradients, *engine[2:]))
    loading = 4 * max(counts.sizes.parameters)  # the first values are sent whole, in fp32
    most = parts | {"gradients": gradients, "buffers": max(loading, start, end, step)}
    moments = [
        dict.fromkeys(most, 0) | {"weights": most["weights"], "buffers": loading},
        most | {"buffers": start, "gradients": gradients * engine.keeps_gradients},
        most | {"buffers": end, "activations": 0},
        most | {"buffers": step, "activations": 0},
    ]
    return most, max(moments, key=lambda moment: sum(moment.values()))


def with_after_step(
    most: dict[str, int],
    at_peak: dict[str, int],
    counts: ParameterCounts,
    strategy: Strategy,
) -> tuple[dict[str, int], dict[str, int]]:
    """The same with the whole copies that an `@after_step` method gets, once a step has ended."""
    if not (counts.after_step and strategy.capabilities.shards):
        return most, at_peak
    gathered = counts.after_step * strategy.master_dtype.itemsize
    after_step = {part: most[part] for part in ("weights", "optimizer")} | {"after_step": gathered}
    peak = max(at_peak, after_step, key=lambda moment: sum(moment.values()))
    return most | {"after_step": gathered}, dict.fromkeys([*most, "after_step"], 0) | peak


def estimate_pass(
    counts: ParameterCounts, micro: MicroBatch, dtype: torch.dtype
) -> tuple[int, float]:
    """A pass's activations and FLOPs, if each token or sample goes through each matrix once."""
    tokens = [
        t.numel() for t in flat_tensors(micro.batch) if t.dtype == torch.int64 and t.ndim == 2
    ]
    rows = max(tokens, default=micro.samples)
    return rows * counts.widths * dtype.itemsize, rows * (
        4.0 * counts.parameters + 2 * counts.trainable
    )
