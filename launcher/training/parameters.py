"""`ParameterLayout`: the parameters as the recipe built them, and which it has frozen since."""

from collections.abc import Iterable
from dataclasses import dataclass

from torch import nn

from launcher.base.errors import Failure, some
from launcher.strategies import Strategy


@dataclass(frozen=True)
class ParameterLayout:
    """The model's parameters as the recipe built them, before any engine changed their shapes."""

    shapes: dict[str, list[int]]
    aliases: dict[str, str]  # for each further name of a tied tensor, its first name
    slots: list[tuple[str, nn.Module, str]]  # each parameter's name, its module, and its key there
    frozen: list[str]
    blocks: list[str]  # the names of the recipe's blocks, inner ones first

    def trainable_shapes(self) -> dict[str, list[int]]:
        frozen = set(self.frozen)
        return {name: shape for name, shape in self.shapes.items() if name not in frozen}

    def check_still_frozen(self, strategy: Strategy) -> None:
        """Stop if the recipe has unfrozen a parameter that no optimizer holds."""
        if not self.frozen:
            return
        trainable = {name for name, p in strategy.visible_parameters() if p.requires_grad}
        if unfrozen := [name for name in self.frozen if name in trainable]:
            raise Failure(
                f"{some(unfrozen)} were frozen when the run began, so the optimizer lacks them.\n"
                "Leave them trainable in model(), and freeze them for a time in the loss."
            )

    def temporarily_frozen(self, strategy: Strategy) -> list[str]:
        """The parameters that began trainable, and that the recipe has frozen for now."""
        frozen = set(self.frozen)
        return [n for n, p in strategy.parameters.items() if not (p.requires_grad or n in frozen)]

    def freeze_temporarily(self, strategy: Strategy, names: Iterable[str]) -> None:
        """Freeze these, and unfreeze the other parameters that began trainable."""
        names = set(names)
        for name in names.symmetric_difference(self.temporarily_frozen(strategy)):
            strategy.parameters[name].requires_grad = name not in names
