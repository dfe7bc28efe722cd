"""Build a torch optimizer from its config, over the parameters or shards that a strategy steps."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from difflib import get_close_matches

import torch
from torch import Tensor
from torch.optim import Optimizer

from launcher.base.callers import users_line
from launcher.base.errors import Refusal, Unsupported, some
from launcher.base.notices import notice
from launcher.distributed.torch_internals.optimizers import has_own_state_dict
from launcher.optim.assignment import Group
from launcher.records.settings import OptimizerSettings
from launcher.targets import Target, convert, parameters
from launcher.values import NonNegative

FUSABLE = (torch.optim.Adam, torch.optim.AdamW)
# These update each element independently, so a flattened shard gives the same result.
_ELEMENTWISE = tuple(
    getattr(torch.optim, name)
    for name in (
        *("ASGD", "Adadelta", "Adam", "AdamW", "Adamax"),
        *("NAdam", "RAdam", "RMSprop", "Rprop", "SGD"),
    )
)
_KNOWN_IN_GROUPS = ("params", "lr_scale", "initial_lr")


class OptimizerFactory:
    """Builds one optimizer. A strategy calls it with the tensors to step, by parameter name.

    Those may be the parameters themselves, their shards or their fp32 master copies. `groups` are
    the recipe's parameter groups, with names in place of tensors.
    """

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
        self._notice_unknown_settings(optimizer)
        return optimizer

    def _notice_unknown_settings(self, optimizer: Optimizer) -> None:
        """Catch a mistyped key in a parameter group, which an optimizer silently ignores.

        torch's optimizers declare all their keys in `defaults`. Others may read more, such as
        Muon's `use_muon`, so there only a near miss of a declared key is reported.
        """
        kind, known = type(optimizer), [*optimizer.defaults, *_KNOWN_IN_GROUPS]
        # Text in a group is taken for a label.
        settings = {k for g in self.groups for k, v in g.items() if not isinstance(v, str | list)}
        unknown = sorted(settings.difference(known))
        if not kind.__module__.startswith("torch."):
            for key in unknown:
                for match in get_close_matches(key, known, n=1, cutoff=0.8):
                    notice(
                        f"{kind.__name__} declares no setting {key}, which the recipe's parameter "
                        f"groups have. Did you mean {match}?"
                    )
        elif unknown:
            notice(
                f"{kind.__name__} has no setting {some(unknown)}, so in the recipe's parameter "
                "groups it has no effect."
            )

    def check_adopted(self, who: str) -> None:
        """Refuse an optimizer that breaks when an engine swaps the tensors in its groups."""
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
    """Turn an error from an optimizer's or a scheduler's constructor into a `Refusal`."""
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
