"""The gradient hooks that a recipe has put on its parameters in `model()`."""

from collections.abc import Callable, Mapping

from torch import nn

from launcher.base.errors import Unsupported, some
from launcher.base.notices import notice
from launcher.distributed.torch_internals.autograd import (
    accumulation_hooks,
    gradient_hooks,
    node_hooks,
)
from launcher.records.plan import Plan
from launcher.strategies import Strategy


def watching_hooks(
    plan: Plan, parameters: Mapping[str, nn.Parameter], strategy: Strategy
) -> Callable[[], None]:
    """Call this on the plain model, and its result once the engine has wrapped that."""
    trained = {name: p for name, p in parameters.items() if p.requires_grad}
    on_nodes = {name: hooks for name, p in trained.items() if (hooks := node_hooks(p))}
    hooked = [n for n, p in trained.items() if gradient_hooks(p) or accumulation_hooks(p)]
    is_split = plan.world_size > 1 or plan.train.may_accumulate(1)
    if (hooked or on_nodes) and (is_split or strategy.precision.scaler):
        notice(
            f"the gradient hook on {some([*hooked, *on_nodes])} sees one micro-batch's part of the "
            "gradient at a time, scaled. That is right for a linear hook, such as a mask, and not "
            "for one that clips or normalises."
        )

    def check() -> None:
        # Casting or replacing a parameter gives it a new node.
        lost = [
            n for n, old in on_nodes.items() if old[0] not in node_hooks(strategy.parameters[n])
        ]
        if lost:
            raise Unsupported(
                f"{some(lost)} has a hook on its autograd node, which {plan.choice('strategy')} "
                f"replaces at {plan.choice('precision')}.\nUse Tensor.register_hook instead."
            )

    return check
