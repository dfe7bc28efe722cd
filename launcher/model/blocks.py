"""The blocks of a model: its units of sharding and of activation checkpointing."""

from collections.abc import Iterable
from functools import partial

from torch import nn
from torch.utils.checkpoint import checkpoint

from launcher.base.errors import Refusal


def inner_first(model: nn.Module, blocks: Iterable[nn.Module]) -> list[nn.Module]:
    """The recipe's blocks, checked, with any that lies inside another before that one."""
    chosen = {id(block) for block in blocks} - {id(model)}
    ordered = [module for _, module in children_first(model) if id(module) in chosen]
    if len(ordered) != len(chosen):
        raise Refusal("the recipe's blocks() gave something that is not a module of its model.")
    return ordered


def children_first(model: nn.Module) -> list[tuple[str, nn.Module]]:
    """Each module once, with its name, in the order of `Module.apply`."""
    names = {module: name for name, module in model.named_modules()}
    order: dict[nn.Module, None] = {}

    def visit(module: nn.Module) -> None:
        for child in module.children():
            visit(child)
        order.setdefault(module)

    visit(model)
    return [(names[module], module) for module in order]


def checkpoint_activations(blocks: list[nn.Module]) -> None:
    if not blocks:
        raise Refusal(
            "train.activation_checkpointing=true needs blocks, and none was found in the model.\n"
            "Keep its layers in an nn.ModuleList, or name them in the recipe's blocks()."
        )
    for block in blocks:
        # Replacing `forward` keeps the parameters' names, which a wrapping module would change.
        block.forward = partial(checkpoint, block.forward, use_reentrant=False)
