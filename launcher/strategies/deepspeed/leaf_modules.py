"""ZeRO-3 leaf modules: those that may call only some of their children, as a layer of experts does.

Stage 3 gathers each module's weights as it is called, so ranks that call different children would
gather different weights. The engine therefore gathers and reduces a leaf module as a whole.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from launcher.model.blocks import separable
from launcher.strategies.base import Setup


def find_leaf_modules(job: Setup) -> list[nn.Module]:
    """The outermost modules within the blocks that hold a list of several others."""

    def within(module: nn.Module) -> list[nn.Module]:
        lists = [c for c in module.children() if isinstance(c, nn.ModuleList | nn.ModuleDict)]
        if type(module).forward is not nn.Module.forward and any(len(c) > 1 for c in lists):
            return [module]
        return [found for child in module.children() for found in within(child)]

    found = list(dict.fromkeys(module for block in job.blocks for module in within(block)))
    inner = {child for module in found for child in list(module.modules())[1:]}
    return separable([module for module in found if module not in inner], job.objective)


class LeafModules:
    """Has each leaf module's gradients reduced once the backward pass is done with that module.

    `reducers` has the engine's function for that, or None for a module that is all frozen.
    """

    def __init__(self, reducers: Mapping[nn.Module, Callable[..., None] | None]) -> None:
        self._modules = list(reducers)
        self._anchors: dict[nn.Module, Tensor] = {}
        for module, reduce in reducers.items():
            if reduce:
                module.register_forward_pre_hook(partial(self._before_call, reduce))

    def begin_pass(self) -> None:
        self._anchors.clear()

    def _before_call(self, reduce: Callable[..., None], module: nn.Module, args: Any) -> None:
        """Create an anchor: a zero that is added to the loss, and whose hook reduces the gradients.

        Autograd runs later operations first, so the hook fires after the backward pass of the whole
        call. Only a module's first call in a pass gets an anchor, so it fires after the other calls
        too.
        """

        def after_backward(gradient: Tensor) -> None:
            if any(parameter.grad is not None for parameter in module.parameters()):
                reduce(module, None, None)

        if torch.is_grad_enabled() and module not in self._anchors:
            device = next(module.parameters()).device
            anchor = torch.zeros((), device=device, requires_grad=True).clone()
            anchor.register_hook(after_backward)
            self._anchors[module] = anchor

    def with_anchors(self, loss: Tensor) -> Tensor:
        return sum(self._anchors.values(), loss)

    def inner_modules(self) -> set[nn.Module]:
        return {inner for module in self._modules for inner in list(module.modules())[1:]}

    def units(self, parameters: Mapping[str, Tensor]) -> list[list[str]]:
        """The names that are gathered together: each leaf module's, and every other one alone."""
        owners = {id(p): id(module) for module in self._modules for p in module.parameters()}
        units: dict[int, list[str]] = {}
        for name, parameter in parameters.items():
            units.setdefault(owners.get(id(parameter), id(parameter)), []).append(name)
        return list(units.values())
