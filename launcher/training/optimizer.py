"""Build the optimizer, over whichever tensors a strategy steps."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from launcher.base.callers import users_line
from launcher.base.errors import Refusal, Unsupported, some
from launcher.base.notices import notice
from launcher.distributed.torch_internals import has_own_state_dict
from launcher.recipe import Recipe
from launcher.targets import Target, convert, parameters
from launcher.training.averaging import is_averaging
from launcher.values import NonNegative

FUSABLE = (torch.optim.Adam, torch.optim.AdamW)
_KNOWN_IN_GROUPS = ("params", "lr_scale", "initial_lr")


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

        self._target = target
        self._argument = first_argument(target)
        self._build = target.bind([self._argument])
        chosen = any(target.node.get(key) is not None for key in ("fused", "foreach"))
        fusable = target.locate() in FUSABLE
        self._options = {"fused": True} if fuse and fusable and not chosen else {}

    @property
    def lr_scales(self) -> list[float]:
        return [
            convert("a parameter group's lr_scale", g.get("lr_scale", 1.0), NonNegative)
            for g in self._groups
        ]

    def __call__(self, tensors: Mapping[str, Tensor]) -> Optimizer:
        groups = [{**g, "params": [tensors[name] for name in g["params"]]} for g in self._groups]
        for group in groups:
            if "lr_scale" in group:  # the launcher applies it, so a scheduler that would must not
                group["lr_scale"] = 1.0
        with rejecting(self._target):
            optimizer: Optimizer = self._build(**{self._argument: groups}, **self._options)
        self._built, self._stepped = optimizer, _stepped(optimizer)
        # Text in a group is taken for a label.
        settings = {k for g in self._groups for k, v in g.items() if not isinstance(v, str | list)}
        unknown = settings - {*optimizer.defaults, *_KNOWN_IN_GROUPS} - _names_in(type(optimizer))
        if unknown:
            notice(
                f"{type(optimizer).__name__} has no setting {some(sorted(unknown))}, so in the "
                "recipe's parameter groups it has no effect."
            )
        return optimizer

    def check_adopted(self, who: str) -> None:
        """Refuse an optimizer that would not survive the engine's changes to its groups."""
        optimizer = self._built
        is_special = has_own_state_dict(optimizer) or is_averaging(optimizer)
        is_wrapper = any(isinstance(value, Optimizer) for value in vars(optimizer).values())
        if (is_special or is_wrapper) and _stepped(optimizer) != self._stepped:
            raise Unsupported(
                f"{who} cannot run {type(optimizer).__name__}: the engine puts other tensors in "
                "its groups, and this optimizer keeps its state elsewhere or changes the weights "
                "outside its step.\nUse strategy=ddp or strategy=fsdp."
            )


@contextmanager
def rejecting(target: Target) -> Iterator[None]:
    """Turn the complaint of an optimizer's or a scheduler's constructor into a refusal."""
    try:
        yield
    except (ValueError, TypeError, IndexError, KeyError, AssertionError) as error:
        raise Refusal(
            f"{target.path} rejects the {target.key}.* settings or the recipe's parameter groups"
            f"{users_line(error)}: {str(error) or type(error).__name__}"
        ) from None


def first_argument(optimizer: Target) -> str:
    """The name under which an optimizer takes its parameters."""
    known = list(parameters(optimizer.locate())[0])
    return "params" if "params" in known or not known else known[0]


def _stepped(optimizer: Optimizer) -> list[int]:
    return [id(tensor) for group in optimizer.param_groups for tensor in group["params"]]


def _names_in(kind: type) -> set[str]:
    """The strings in a class's methods, among which are all the keys that it looks up."""
    functions = [
        inspect.unwrap(f)
        for base in kind.__mro__
        for f in vars(base).values()
        if inspect.isfunction(f)
    ]
    return {c for f in functions for c in f.__code__.co_consts if isinstance(c, str)}


def _as_groups(given: list[Any]) -> list[dict[str, Any]]:
    groups = given if given and isinstance(given[0], Mapping) else [{"params": given}]
    result = []
    for group in groups:
        members = [group["params"]] if isinstance(group["params"], Tensor) else group["params"]
        result.append({**group, "params": [p[1] if isinstance(p, tuple) else p for p in members]})
    return result
