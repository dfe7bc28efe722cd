"""Figures for what cannot be traced: an engine's shards, or a step that depends on values."""

from dataclasses import dataclass

import torch
from torch import nn

from launcher.base.nested import flat_tensors
from launcher.data.sources import MicroBatch
from launcher.estimation.subject import Subject
from launcher.estimation.tracker import Tracker
from launcher.model.building import build_model
from launcher.runs.plan import Plan
from launcher.strategies import Strategy

ADAM_STATE = 2.0  # numbers for each parameter


@dataclass(frozen=True)
class Census:
    """A model's sizes, in elements."""

    parameters: int
    trainable: int
    gathered: int  # at once where weights are sharded: two blocks, and all that is in none
    widths: int  # of the inputs and outputs of all matrices together
    built_bytes: int

    @classmethod
    def of(cls, subject: Subject, seed: int) -> "Census":
        subject.build_without_values()
        with Tracker().tracing():
            model = build_model(subject.recipe, seed)
            blocks = [_count(block) for block in subject.recipe.blocks(model)]
        parameters = list(model.parameters())
        lookups = {id(m.weight) for m in model.modules() if isinstance(m, nn.Embedding)}
        matrices = [p for p in parameters if p.ndim > 1 and id(p) not in lookups]
        return cls(
            parameters=_count(model),
            trainable=sum(p.numel() for p in parameters if p.requires_grad),
            gathered=max(0, _count(model) - sum(blocks)) + 2 * max(blocks, default=0),
            widths=sum(p.shape[-1] + p.shape[-2] for p in matrices),
            built_bytes=subject.built_bytes,
        )


def held(
    census: Census, plan: Plan, strategy: Strategy, state: float, on_gpu: bool
) -> dict[str, int]:
    """The bytes of a rank's weights, gradients and optimizer, as the ZeRO paper counts them.

    `state` is how many numbers the optimizer keeps for each parameter.
    """
    shards, ranks = strategy.capabilities.shards, plan.world_size
    if getattr(strategy, "hybrid", False):
        ranks = plan.devices
    working, master = strategy.working_dtype.itemsize, strategy.master_dtype.itemsize
    weights: float = census.parameters * working
    gradients: float = census.trainable * working
    if "weights" in shards:
        weights = weights / ranks + census.gathered * strategy.precision.compute_dtype.itemsize
    if "gradients" in shards:
        gradients = census.trainable * master / ranks
    elif not shards and ranks > 1 and plan.train.may_accumulate(ranks):
        gradients *= 2  # DDP's buckets, and the sum that is on its way there
    stepped = census.trainable * master / (ranks if "state" in shards else 1)
    if on_gpu and plan.settings.strategy.offload:
        stepped = 0
    has_own_masters = "state" in shards and plan.choices["strategy"] != "fsdp"
    parts = {
        "weights": weights + stepped * has_own_masters,
        "gradients": gradients,
        "optimizer": stepped * state,
    }
    return {part: round(size) for part, size in parts.items()}


def rough_pass(census: Census, micro: MicroBatch, dtype: torch.dtype) -> tuple[int, float]:
    """A pass's activations and FLOPs, if each token or sample goes through each matrix once."""
    tokens = [
        t.numel() for t in flat_tensors(micro.batch) if t.dtype == torch.int64 and t.ndim == 2
    ]
    rows = max(tokens, default=micro.samples)
    return rows * census.widths * dtype.itemsize, rows * (
        4.0 * census.parameters + 2 * census.trainable
    )


def _count(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())
