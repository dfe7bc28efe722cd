"""Find the RNG objects that a recipe or data set holds, to reseed them like the global RNGs."""

import random
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import torch

from launcher.base.attributes import GENERATORS, walk
from launcher.data.seeding import derive


class OwnGenerators:
    """The torch, NumPy and Python generators reachable from `roots`, except those in `others`.

    Sources and the worker reseed them from the position in the run, so no RNG state has to be
    saved. Each generator's seeds are salted with its initial state, so the user's seed still
    matters.
    """

    def __init__(
        self, roots: Mapping[str, Any], others: Collection[Any] = (), beside: Any = None
    ) -> None:
        """`beside` is an object that the search does not enter."""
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
        """Return a value that changes whenever one of the generators is drawn from."""
        return list(map(_state_of, self.found.values()))

    def take_salts(self, salts: Mapping[str, int]) -> None:
        """Adopt another rank's or a checkpoint's salts: unseeded generators start differently."""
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
