"""Find the attributes of a recipe and of its modules that hold certain tensors or modules."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from launcher.base.attributes import MODULE_BOOKKEEPING, walk
from launcher.recipe import Recipe


def held_tensors(recipe: Recipe, model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """The tensors that are not the model's own, each with the attribute that leads to it."""
    own = {id(each) for each in (recipe, *model.modules(), *model.parameters(), *model.buffers())}
    owners: dict[str, Any] = {"self": recipe}
    owners |= {f"model.{name}".rstrip("."): module for name, module in model.named_modules()}
    seen = set(own)
    for name, owner in owners.items():
        attribute = name
        for place in walk(name, vars(owner), seen, skip=MODULE_BOOKKEEPING):
            attribute = place.path if place.owner == name else attribute
            if isinstance(place.value, Tensor) and id(place.value) not in own:
                yield attribute, place.value


def holders_of(tensors: list[Tensor], recipe: Recipe, model: nn.Module) -> list[str]:
    wanted = set(map(id, tensors))
    return list(dict.fromkeys(name for name, t in held_tensors(recipe, model) if id(t) in wanted))


def holds_any(recipe: Recipe, modules: list[nn.Module]) -> bool:
    """Whether any of these modules can be reached from the recipe's attributes."""
    wanted = set(map(id, modules))
    return any(id(place.value) in wanted for place in walk("self", vars(recipe), set()))
