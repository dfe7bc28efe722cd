"""Build the optimizer, over whichever tensors a strategy steps."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from launcher.base.errors import Refusal, some
from launcher.base.notices import notice
from launcher.recipe import Recipe
from launcher.targets import Target

FUSABLE = (torch.optim.Adam, torch.optim.AdamW)


class OptimizerFactory:
    """The recipe's parameter groups, by name. Parameters that are in none become frozen."""

    def __init__(self, recipe: Recipe, model: nn.Module, target: Target, fuse: bool) -> None:
        names = {id(parameter): name for name, parameter in model.named_parameters()}
        self._groups = []
        for group in _as_groups(list(recipe.parameter_groups(model))):
            if any(id(parameter) not in names for parameter in group["params"]):
                raise Refusal("the recipe's parameter_groups() gave a tensor that its model lacks.")
            if members := [names[id(p)] for p in group["params"] if p.requires_grad]:
                self._groups.append({**group, "params": members})
        if not self._groups:
            raise Refusal("the recipe's model has no parameter to train.")

        grouped = {name for group in self._groups for name in group["params"]}
        left = {n: p for n, p in model.named_parameters() if p.requires_grad and n not in grouped}
        for parameter in left.values():
            parameter.requires_grad_(False)
        if left:
            notice(f"{some(left)} are in no parameter group, and so are frozen.")

        self._build = target.bind(["params"])
        chosen = any(target.node.get(key) is not None for key in ("fused", "foreach"))
        fusable = target.locate() in FUSABLE
        self._options = {"fused": True} if fuse and fusable and not chosen else {}

    def __call__(self, tensors: Mapping[str, Tensor]) -> Optimizer:
        groups = [{**g, "params": [tensors[name] for name in g["params"]]} for g in self._groups]
        optimizer: Optimizer = self._build(params=groups, **self._options)
        return optimizer


def _as_groups(given: list[Any]) -> list[dict[str, Any]]:
    groups = given if given and isinstance(given[0], Mapping) else [{"params": given}]
    result = []
    for group in groups:
        members = [group["params"]] if isinstance(group["params"], Tensor) else group["params"]
        result.append({**group, "params": [p[1] if isinstance(p, tuple) else p for p in members]})
    return result
