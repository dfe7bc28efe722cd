"""Frozen weights under Gemini, which the launcher shards itself."""

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import TensorDataset

from launcher.base.errors import Failure
from tests.contract.test_hazards import ARGUMENTS, assert_matches_plain
from tests.hazards import Hazard, Net, using
from tests.support.cells import engines, over

on_gemini = over(ranks=[2], keep=lambda cell: engines("16")(cell) and "gemini" in cell.engine)


class Frozen(Hazard):
    def model(self):
        model = super().model()
        model.blocks.requires_grad_(False)
        return model


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Parameter(torch.empty(6, 6)), nn.Parameter(torch.empty(6, 6))

    def forward(self, x):
        output = torch.zeros_like(x)
        for weight, rows in ((self.a, self.takes_a), (self.b, ~self.takes_a)):
            if rows.any():
                output[rows] = functional.linear(x[rows], weight).to(x.dtype)
        return output


class OneExpertEach(Frozen):
    """Of each batch of eight, the first rank has the first four samples."""

    block, for_a = Experts, 4

    def train_data(self):
        return TensorDataset(*super().train_data()[:24])

    eval_data = train_data

    def loss(self, model, batch):
        for block in model.blocks:
            block.takes_a = batch[2] % 8 < self.for_a
        return super().loss(model, batch)


class BothOnOneRank(OneExpertEach):
    for_a = 2


class Raw(nn.Linear):
    def forward(self, x):
        return functional.linear(x, self.weight.data, self.bias)


class ThroughData(Frozen):
    block = staticmethod(lambda: Raw(6, 6))


class Indexed(nn.Linear):
    def __init__(self):
        super().__init__(6, 6)
        self.table = nn.Parameter(torch.tensor([[4097, 5001, 3, 4, 5, 6]]), requires_grad=False)

    def forward(self, x):
        return super().forward(x) * (self.table % 2)


class WithIntegers(Hazard):
    def model(self):
        torch.manual_seed(0)
        return Net(Indexed)


@pytest.mark.matrix(but=["cpu-OneExpertEach", "cpu-WithIntegers", "cuda-ThroughData"])
@pytest.mark.parametrize("recipe", [OneExpertEach, BothOnOneRank, ThroughData, WithIntegers])
@on_gemini
def test_update_matches_plain_pytorch_with_frozen_weights(train, cell, ranks, recipe):
    run = train(*using(recipe), *ARGUMENTS, *cell.overrides(), ranks=ranks)
    assert_matches_plain(run, recipe, cell.tolerance)


class ChoosingOutside(Hazard):
    def model(self):
        model = super().model()
        model.tables = nn.ParameterList([*torch.randn(2, 6, 6)]).requires_grad_(False)
        return model

    def loss(self, model, batch):
        weight = model.tables[int(batch[2][0] % 8 >= 4)]
        extra = functional.linear(model.first(batch[0]), weight).square().mean()
        return {"loss": super().loss(model, batch)["loss"] + extra}


@on_gemini
def test_ranks_that_gather_different_frozen_weights_raise_before_the_update(train, cell, ranks):
    with pytest.raises(Failure, match="the ranks have used different frozen weights"):
        train(*using(ChoosingOutside), *ARGUMENTS, *cell.overrides(), ranks=ranks)
