"""Order and filter a model's blocks, the units of sharding and of activation checkpointing."""

from collections import Counter
from collections.abc import Iterable, Sequence

from torch import nn

from launcher.base.errors import Refusal


def inner_first(model: nn.Module, blocks: Iterable[nn.Module]) -> list[nn.Module]:
    """Validate the recipe's blocks, and order them so that a nested one precedes its parent."""
    chosen = {id(block) for block in blocks} - {id(model)}
    ordered = [module for _, module in children_first(model) if id(module) in chosen]
    if len(ordered) != len(chosen):
        raise Refusal("the recipe's blocks() gave something that is not a module of its model.")
    return ordered


def children_first(model: nn.Module) -> list[tuple[str, nn.Module]]:
    """List each module once with its name, in post-order, as `Module.apply` visits them."""
    names = {module: name for name, module in model.named_modules()}
    order: dict[nn.Module, None] = {}

    def visit(module: nn.Module) -> None:
        for child in module.children():
            visit(child)
        order.setdefault(module)

    visit(model)
    return [(names[module], module) for module in order]


def separable(blocks: Sequence[nn.Module], root: nn.Module) -> list[nn.Module]:
    """The blocks that share no parameter with the rest of the model."""

    def uses(module: nn.Module) -> Counter[int]:
        return Counter(id(p) for m in module.modules() for p in m.parameters(recurse=False))

    everywhere = uses(root)
    return [b for b in blocks if all(everywhere[key] == n for key, n in uses(b).items())]
