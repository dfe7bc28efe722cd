"""Watching a recipe's attributes costs little, however large they are."""

import torch
from torch import nn

from launcher.inspection.state import RecipeState
from tests.recipes import Line


def test_tensor_that_is_not_contiguous_is_watched_without_a_copy():
    recipe, row = Line(), torch.zeros(1 << 10)
    recipe.table = row.expand(1 << 30, -1)  # four terabytes, if it were copied
    state = RecipeState(recipe, nn.Identity())
    before = state.fingerprints()
    assert not state.changed_since(before)
    row += 1
    assert list(state.changed_since(before)) == ["self.table"]
