"""Memory formulas for what cannot be traced: an engine's shards, or a data-dependent step."""

from dataclasses import dataclass

import torch
from torch import nn

from launcher.base.nested import flat_tensors
from launcher.data.sources import MicroBatch
from launcher.estimation.inputs import TraceInputs
from launcher.estimation.tracker import MemoryTracker
from launcher.model.building import build_model
from launcher.model.weights import named_tensors
from launcher.optim.assignment import marked_hooks
from launcher.records.plan import Plan
from launcher.strategies import Strategy
from launcher.strategies.footprint import Footprint, ModelSizes
from launcher.training.frozen_models import build_frozen, frozen_blocks

ADAM_STATE = 2.0  # values for each parameter: the two moments


@dataclass(frozen=True)
class ParameterCounts:
    """The model's sizes that the formulas need, in elements. `Estimator` measures them once."""

    sizes: ModelSizes
    widths: int  # input width plus output width, summed over all weight matrices
    built_bytes: int  # what the recipe's `model()` allocates, in bytes
    after_step: int  # the most elements that are gathered for one `@after_step` method
    frozen_bytes: int  # of the `@frozen` models
    frozen_block_bytes: int  # the part of those that can be sharded

    @property
    def parameters(self) -> int:
        return sum(self.sizes.parameters)

    @property
    def trainable(self) -> int:
        return sum(self.sizes.trainable)

    @property
    def gathered(self) -> int:
        """The elements that FSDP has unsharded at once: two blocks, and all outside the blocks."""
        blocks = self.sizes.blocks
        return max(0, self.parameters - sum(blocks)) + 2 * max(blocks, default=0)

    @classmethod
    def of(cls, inputs: TraceInputs, seed: int) -> "ParameterCounts":
        inputs.use_fake_weights(seed)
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
        frozen = build_frozen(inputs.recipe, seed).values()
        blocks = [block for each in frozen for block in frozen_blocks(inputs.recipe, each)]
        whole = sum(tensor.nbytes for each in frozen for tensor in named_tensors(each).values())
        in_blocks = sum(weight.nbytes for block in blocks for weight in block.parameters())
        return cls(sizes, widths, inputs.built_bytes, after_step, whole, in_blocks)


def zero_memory(
    counts: ParameterCounts, plan: Plan, strategy: Strategy, state: float, on_gpu: bool
) -> dict[str, int]:
    """Return a rank's bytes of weights, gradients and optimizer state, as in the ZeRO paper.

    `state` is the number of values that the optimizer keeps for each parameter.
    """
    shards, ranks = strategy.capabilities.shards, plan.world_size
    if getattr(strategy, "hybrid", False):
        ranks = plan.devices
    working, master = strategy.working_dtype.itemsize, strategy.master_dtype.itemsize
    weights: float = counts.parameters * working
    gradients: float = counts.trainable * working
    if "weights" in shards:
        weights /= ranks
        if not strategy.footprint(plan, counts.sizes):  # a footprint includes gathered weights
            weights += counts.gathered * strategy.precision.compute_dtype.itemsize
    if "gradients" in shards:
        gradients = counts.trainable * master / ranks
        if on_gpu and plan.settings.strategy.offload:
            gradients = 0
    elif not shards and ranks > 1 and plan.train.may_accumulate(ranks):
        gradients *= 2  # DDP's buckets, plus the gradients that accumulate outside them
    stepped = counts.trainable * master / (ranks if "state" in shards else 1)
    if on_gpu and plan.settings.strategy.offload:
        stepped = 0
    # Sharded weights that are already in the master dtype need no separate master copy.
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
    """Add an engine's buffers. Return each category's maximum, and its size at the overall peak."""
    gradients, start, end, step = map(round, (engine.gradients, *engine[2:]))
    loading = 4 * max(counts.sizes.parameters)  # initial weights are broadcast unsharded, in fp32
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
    """Add the unsharded weights that are gathered for an `@after_step` method between steps."""
    if not (counts.after_step and strategy.capabilities.shards):
        return most, at_peak
    gathered = counts.after_step * strategy.master_dtype.itemsize
    after_step = {part: most[part] for part in ("weights", "optimizer")} | {"after_step": gathered}
    peak = max(at_peak, after_step, key=lambda moment: sum(moment.values()))
    return most | {"after_step": gathered}, dict.fromkeys([*most, "after_step"], 0) | peak


def frozen_memory(counts: ParameterCounts, plan: Plan, strategy: Strategy) -> int:
    """What a rank holds of the `@frozen` models between passes."""
    ranks = plan.world_size if strategy.shards_frozen_models else 1
    return counts.frozen_bytes - counts.frozen_block_bytes * (ranks - 1) // ranks


def estimate_pass(
    counts: ParameterCounts, micro: MicroBatch, dtype: torch.dtype
) -> tuple[int, float]:
    """A pass's activation bytes and FLOPs, if each token or sample meets each matrix once."""
    tokens = [
        t.numel() for t in flat_tensors(micro.batch) if t.dtype == torch.int64 and t.ndim == 2
    ]
    rows = max(tokens, default=micro.samples)
    return rows * counts.widths * dtype.itemsize, rows * (
        4.0 * counts.parameters + 2 * counts.trainable
    )
