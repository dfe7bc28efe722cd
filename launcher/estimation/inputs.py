"""The inputs of an estimate: a recipe's real batches, and its model with fake weights."""

import itertools
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import nn

from launcher.base.errors import Refusal
from launcher.base.nested import flat_tensors
from launcher.data.loader import load
from launcher.data.sources import MicroBatch, Source
from launcher.distributed.torch_internals.tracing import swap_in_place
from launcher.distributed.world import World
from launcher.recipe import Recipe
from launcher.records.plan import Plan
from launcher.training.frozen_models import build_frozen
from launcher.worker.recipes import begin_recipe, open_sources

_STEPS_READ = 16


class Workload(NamedTuple):
    """The micro-batches that rank 0 gets in a step, measured on the first few batches."""

    largest: MicroBatch  # the one with the most elements
    passes: int  # the most micro-batches in one step
    per_step: float  # the size of an average global batch, in units of `largest`
    batch_size: int
    has_larger_eval_batch: bool  # whether a first held-out micro-batch is larger than `largest`


@dataclass
class TraceInputs:
    """A newly built recipe and its workload. `Estimator` makes one for each trace.

    The recipe has opened its data, since its model may depend on that.
    """

    recipe: Recipe
    workload: Workload
    built_bytes: int = 0  # of the parameters that `model()` builds, except on the meta device

    @classmethod
    def of(cls, plan: Plan, data: World) -> "TraceInputs":
        recipe = begin_recipe(plan)
        recipe.prepare()
        source, held_out = open_sources(plan, recipe, data)
        largest, passes, size, samples = None, 0, 0, 0
        for micros in _first_batches(source, _STEPS_READ):
            largest = max([*filter(None, [largest]), *micros], key=_size, default=None)
            passes = max(passes, len(micros))
            size += sum(map(_size, micros))
            samples += sum(micro.samples for micro in micros)
        if largest is None:
            raise Refusal("the recipe's first batches all have weight 0.\nCheck its weight().")
        batch_size = source.split.batch_size
        per_step = size / samples * batch_size / _size(largest)
        evaluated = [
            m for each in held_out.values() for own in _first_batches(each, 1) for m in own
        ]
        has_larger_eval_batch = max(map(_size, evaluated), default=0) > _size(largest)
        return cls(recipe, Workload(largest, passes, per_step, batch_size, has_larger_eval_batch))

    def use_fake_weights(self, seed: int) -> None:
        """Patch `recipe.model` to recreate all models' weights, which are fake while tracing."""
        build = self.recipe.model

        def model() -> nn.Module:
            built = build()
            if isinstance(built, nn.Module):
                self.built_bytes = sum(p.nbytes for p in built.parameters() if not p.is_meta)
                for each in (built, *build_frozen(self.recipe, seed).values()):
                    _replace_with_fake_weights(each)
            return built

        vars(self.recipe)["model"] = model


def _first_batches(source: Source, count: int) -> Iterator[list[MicroBatch]]:
    with closing(
        load(source, source.start, epochs=1, first_step=1, workers=0, pin=False)
    ) as batches:
        for batch in itertools.islice(batches, count):
            yield [micro for micro in batch.micro_batches if micro.weight]


def _size(micro: MicroBatch) -> int:
    return sum(tensor.numel() for tensor in flat_tensors(micro.batch)) or micro.samples


def _replace_with_fake_weights(model: nn.Module) -> None:
    """Recreate the weights, which may have been read from a file, and all meta tensors."""
    for tensor in (*model.parameters(), *model.buffers()):
        if tensor.is_meta or (type(tensor) is nn.Parameter and tensor.is_floating_point()):
            swap_in_place(tensor, torch.zeros(tensor.shape, dtype=tensor.dtype))
