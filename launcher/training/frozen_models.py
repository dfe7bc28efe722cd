"""Build a recipe's `@frozen` models, and put them on the device, whole or sharded."""

import hashlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from launcher.base.errors import Refusal, some
from launcher.data.seeding import derive, seed_host
from launcher.distributed.torch_internals.tracing import is_fake
from launcher.distributed.world import World
from launcher.inspection.frozen_weights import FrozenWeightCheck
from launcher.inspection.writes import bit_checksum
from launcher.marks import frozen_names
from launcher.model.blocks import separable
from launcher.model.frozen_block import FrozenBlock
from launcher.model.weights import named_tensors, take_initial_values
from launcher.recipe import Recipe


def build_frozen(recipe: Recipe, seed: int) -> dict[str, nn.Module]:
    """Each has a seed of its own, so adding one changes no other model's initial weights."""
    models = {}
    for name in frozen_names(type(recipe)):
        if name in vars(recipe):
            raise Refusal(
                f"{type(recipe).__name__} sets self.{name}, which hides its @frozen method.\n"
                "Give the attribute another name."
            )
        seed_host(derive(seed, "frozen", name))
        if (model := getattr(recipe, name)) is not None:
            models[name] = model
    return models


def frozen_blocks(recipe: Recipe, model: nn.Module) -> list[nn.Module]:
    """The default blocks, since a recipe's own `blocks` is for the model that it trains."""
    return separable(list(Recipe.blocks(recipe, model)), model)


class FrozenModels:
    """All ranks make it together, before the engine has the `trained` model.

    With `shards`, a rank keeps its share of each block, and all that is outside the blocks.
    """

    def __init__(
        self, recipe: Recipe, trained: nn.Module, seed: int, world: World, shards: bool
    ) -> None:
        self.models = build_frozen(recipe, seed)
        self.blocks: list[FrozenBlock] = []
        self.digests: dict[str, str] = {}  # of each model's weights
        self._recipe, self._world = recipe, world
        self.writes = FrozenWeightCheck(self.models)
        taken = set(named_tensors(trained).values()) if self.models else set()
        for name, model in self.models.items():
            if shared := [key for key, tensor in named_tensors(model).items() if tensor in taken]:
                raise Refusal(
                    f"the @frozen {name} shares {some(shared)} with another of the recipe's "
                    "models.\nBuild or load it anew."
                )
            taken |= set(named_tensors(model).values())
        for name, model in self.models.items():
            self._place(name, model, derive(seed, "frozen", name), shards and world.size > 1)
        for theirs in world.gather(self.digests) if self.models else ():
            for name in (name for name, digest in self.digests.items() if theirs[name] != digest):
                raise Refusal(
                    f"the @frozen {name} has other weights on each rank.\nLoad them from one file, "
                    "or draw them from torch's global generator, which is seeded."
                )

    def _place(self, name: str, model: nn.Module, seed: int, shards: bool) -> None:
        recipe, device = self._recipe, self._world.device
        values = take_initial_values(recipe, model, seed, None, partial(frozen_blocks, recipe))
        paths = {module: path for path, module in model.named_modules()}
        chosen = frozen_blocks(recipe, model) if shards else []
        blocks = [
            FrozenBlock(f"{name}.{paths[each]}", each, self._world, self.writes.inspect_gathered)
            for each in chosen
        ]
        holders = {id(p): (b, key) for b in blocks for key, p in b.module.named_parameters()}
        tensors, stored, checksums = named_tensors(model), set(model.state_dict()), []
        for key, value in values:
            if holder := holders.get(id(tensors[key])):
                holder[0].keep(holder[1], value)
            tensors[key].data = value.new_empty(0) if holder else value.to(device)
            if key in stored and not is_fake(value):
                checksums.append((key, value.shape, value.dtype, int(bit_checksum(value))))
                placed = value.to(device) if holder else tensors[key].detach()
                self.writes.remember(f"{name}.{key}", placed)
        model.to(device)  # for the modules that keep more than their tensors, as an RNN does
        for key, tensor in tensors.items():
            if key in stored and id(tensor) not in holders:
                self.writes.watch(f"{name}.{key}", tensor)
        for block in blocks:
            block.begin()
        self.blocks += blocks
        self.digests[name] = hashlib.sha256(repr(sorted(checksums)).encode()).hexdigest()

    @property
    def dtypes(self) -> set[torch.dtype]:
        weights = (each for model in self.models.values() for each in model.parameters())
        return {weight.dtype for weight in weights if weight.is_floating_point()}

    def tensors(self) -> list[Tensor]:
        """All that this rank holds of them."""
        own = (each for model in self.models.values() for each in named_tensors(model).values())
        return [*own, *(block.shard for block in self.blocks)]

    @contextmanager
    def gathered(self) -> Iterator[None]:
        """All ranks must enter it. Meanwhile, each can call the models by itself."""
        with ExitStack() as stack:
            for block in self.blocks:
                stack.enter_context(block.gathered())
            yield
