"""Build an optimizer, over whichever tensors a strategy steps."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.optim import Optimizer

from launcher.base.callers import users_line
from launcher.base.errors import Refusal, Unsupported, some
from launcher.base.notices import notice
from launcher.distributed.torch_internals import has_own_state_dict
from launcher.optim.assignment import Group
from launcher.runs.settings import OptimizerSettings
from launcher.targets import Target, convert, parameters
from launcher.values import NonNegative

FUSABLE = (torch.optim.Adam, torch.optim.AdamW)
# Optimizers that treat each element alone, and so do not notice a flattened shard.
_ELEMENTWISE = tuple(
    getattr(torch.optim, name)
    for name in (
        *("ASGD", "Adadelta", "Adam", "AdamW", "Adamax"),
        *("NAdam", "RAdam", "RMSprop", "Rprop", "SGD"),
    )
)
_KNOWN_IN_GROUPS = ("params", "lr_scale", "initial_lr")


class OptimizerFactory:
    """Builds one optimizer, given a tensor for each parameter of its groups that it is to step."""

    def __init__(self, target: OptimizerSettings, groups: list[Group], fuse: bool) -> None:
        self.groups = groups
        self.names = [name for group in groups for name in group["params"]]
        self.target = target
        self._argument = first_argument(target)
        self._build = target.bind([self._argument])
        chosen = any(target.node.get(key) is not None for key in ("fused", "foreach"))
        fusable = target.locate() in FUSABLE
        self._options = {"fused": True} if fuse and fusable and not chosen else {}

    @property
    def is_elementwise(self) -> bool:
        declared = self.target.node.get("elementwise")
        return self.target.locate() in _ELEMENTWISE if declared is None else bool(declared)

    @property
    def lr_scales(self) -> list[float]:
        return [
            convert("a parameter group's lr_scale", g.get("lr_scale", 1.0), NonNegative)
            for g in self.groups
        ]

    def __call__(self, tensors: Mapping[str, Tensor]) -> Optimizer:
        groups = [
            {**g, "params": [tensors[n] for n in g["params"] if n in tensors]} for g in self.groups
        ]
        for group in groups:
            if "lr_scale" in group:  # the launcher applies it, so a scheduler that would must not
                group["lr_scale"] = 1.0
        with rejecting(self.target):
            optimizer: Optimizer = self._build(**{self._argument: groups}, **self._options)
        self._built, self._stepped = optimizer, _stepped(optimizer)
        # Text in a group is taken for a label.
        settings = {k for g in self.groups for k, v in g.items() if not isinstance(v, str | list)}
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
        is_special = has_own_state_dict(optimizer)
        is_wrapper = any(isinstance(value, Optimizer) for value in vars(optimizer).values())
        if (is_special or is_wrapper) and _stepped(optimizer) != self._stepped:
            raise Unsupported(
                f"{who} cannot run {type(optimizer).__name__}: the engine puts other tensors in "
                "its groups, and this optimizer keeps its state elsewhere.\n"
                f"Use {self.target.key}.elementwise=false, strategy=ddp or strategy=fsdp."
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
