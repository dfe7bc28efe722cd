"""Generators that a recipe or its data keeps, which are reseeded as the global ones are."""

import random
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import torch

from launcher.base.attributes import GENERATORS, walk
from launcher.data.seeding import derive


class OwnGenerators:
    """The generators that can be reached from some named objects, apart from `others`.

    Each has a salt that follows from its state as it was found, so its own seed still matters.
    """

    def __init__(
        self, roots: Mapping[str, Any], others: Collection[Any] = (), beside: Any = None
    ) -> None:
        """The search does not go into `beside`."""
        taken = {*map(id, others), id(torch.default_generator)}
        self.found: dict[str, Any] = {}
        for place in walk("", dict(roots), {id(beside)}):
            is_seedable = isinstance(value := place.value, GENERATORS)
            if (
                is_seedable
                and id(value) not in taken
                and not isinstance(value, random.SystemRandom)
            ):
                taken.add(id(value))
                self.found[place.path.removeprefix(".")] = value
        self.salts = {path: derive(_state_of(each)) for path, each in self.found.items()}

    def __bool__(self) -> bool:
        return bool(self.found)

    def seed(self, seed: int) -> None:
        for path, generator in self.found.items():
            _reseed(generator, derive(seed, path, self.salts[path]))

    def state(self) -> list[Any]:
        """Something that compares unequal once any of them has been drawn from."""
        return list(map(_state_of, self.found.values()))

    def take_salts(self, salts: Mapping[str, int]) -> None:
        """Use those of another rank or process, where an unseeded generator began elsewhere."""
        self.salts = {path: salts.get(path, salt) for path, salt in self.salts.items()}


def _reseed(generator: Any, seed: int) -> None:
    if isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    else:
        generator.seed(seed >> 31)


def _state_of(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    if isinstance(generator, random.Random):
        return generator.getstate()
    is_legacy = isinstance(generator, np.random.RandomState)
    return repr(generator.get_state(legacy=False) if is_legacy else generator.bit_generator.state)
