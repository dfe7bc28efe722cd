"""Views of the weights that a recipe keeps from `model()`, such as the values of a state dict.

In plain PyTorch they follow the weights. An engine that moves the weights leaves them behind.
"""

from functools import partial

import torch
from torch import Tensor, nn

from launcher.base.errors import Failure, some
from launcher.base.notices import notice
from launcher.distributed.torch_internals.dispatch import without_torch_function
from launcher.distributed.torch_internals.tensors import is_dtensor
from launcher.inspection.holders import held_tensors, holders_of
from launcher.inspection.writes import checksum
from launcher.recipe import Recipe
from launcher.strategies import Strategy


class KeptViews:
    """Finds such views in the plain model, and later reports those that an engine has orphaned."""

    def __init__(self, recipe: Recipe, model: nn.Module) -> None:
        self._holders_of = partial(holders_of, recipe=recipe, model=model)
        names = {_memory(p): name for name, p in model.named_parameters()}
        self._views = [
            (names[memory], tensor)
            for _, tensor in held_tensors(recipe, model)
            if (memory := _memory(tensor)) and memory in names
        ]
        self._left_behind: list[tuple[Tensor, str]] = []  # each with its checksum
        self._has_warned = False

    def find_left_behind(self, strategy: Strategy) -> None:
        """Call this once the engine holds the initial weights."""
        self._left_behind = [
            (view, checksum(view))
            for name, view in self._views
            if _memory(view) and _memory(view) != _memory(strategy.parameters[name])
        ]
        self._views = []

    def check(self, who: str) -> None:
        """Call this after a pass, in which a layer such as spectral norm has renewed its own."""
        if not self._left_behind:
            return
        written = [view for view, before in self._left_behind if checksum(view) != before]
        fix = "Look the parameter up on its module each time"
        if holders := self._holders_of(written):
            raise Failure(
                f"the recipe writes to the weights through {some(holders)}, a view from before "
                f"{who} moved them, so the write is lost.\n{fix}."
            )
        if self._has_warned:
            return
        self._has_warned = True
        if holders := self._holders_of([view for view, _ in self._left_behind]):
            notice(
                f"{some(holders)} is a view of the weights from before {who} moved them, so it "
                f"keeps their initial values. {fix}, or clone() it if that is meant."
            )


def _memory(tensor: Tensor) -> int:
    """The address of a tensor's storage, or 0 if it has none of its own."""
    with without_torch_function():
        is_plain = tensor.layout == torch.strided and not is_dtensor(tensor)
        return tensor.untyped_storage().data_ptr() if is_plain else 0
