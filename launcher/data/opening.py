"""Choose the source for what a recipe gives as its data."""

from collections.abc import Sized
from typing import Any

from torch.utils.data import IterableDataset

from launcher.base.errors import Refusal
from launcher.data.indexed import IndexedSource
from launcher.data.iterable import IterableSource
from launcher.data.order import Split
from launcher.data.seeding import derive
from launcher.data.sources import Source
from launcher.recipe import Recipe


def open_source(
    recipe: Recipe, method: str, data: Any, split: Split, seed: int, shuffle: bool
) -> Source:
    seed = derive(seed, method)
    if isinstance(data, IterableDataset):
        return IterableSource(recipe, data, split, seed)
    if not (isinstance(data, Sized) and hasattr(data, "__getitem__")):
        raise Refusal(
            f"the recipe's {method}() gave a {type(data).__name__}.\nReturn a Dataset with "
            "__len__ and __getitem__, or an IterableDataset; the launcher makes the batches."
        )
    if len(data) == 0:
        raise Refusal(f"the recipe's {method}() gave an empty data set.")
    return IndexedSource(recipe, data, split, seed, shuffle)
