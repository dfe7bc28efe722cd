"""An activation that is changed in place stays changed, under each engine."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from launcher import Recipe
from tests.contract.test_post_training import DATA, SETTINGS, network
from tests.contract.test_pretraining import using
from tests.support.cells import engines, over
from tests.support.results import update_error

pytestmark = pytest.mark.slow


class Overwriting(Recipe):
    def model(self):
        return network()

    def train_data(self):
        return DATA

    def loss(self, model, batch):
        hidden = model(batch)
        alias = hidden[:, :2]
        alias.mul_(3)
        hidden.sub_(1)
        functional.leaky_relu(hidden, 0.5, inplace=True)
        total = torch.zeros(len(batch), device=batch.device)
        total.add_(hidden.float().square().sum(1))
        return total.mean()


class Masking(nn.Module):
    """Writes its own weights into an activation, as position embeddings and mask tokens do."""

    def __init__(self):
        super().__init__()
        self.body = network()
        width = self.body(DATA[:1]).shape[1]
        self.token, self.position, self.gain = (
            nn.Parameter(torch.linspace(0.5, end, width)) for end in (-1, 1, 2)
        )
        self.fixed = nn.Parameter(torch.linspace(0, 1, width).unsqueeze(0), requires_grad=False)

    def forward(self, batch):
        hidden = self.body(batch)
        hidden[batch[:, 0] > 0] = self.token
        hidden += self.position
        hidden -= self.fixed
        hidden[:, :].mul_(self.gain)
        plain = torch.ones_like(hidden)
        plain.addcmul_(hidden, self.gain)
        return plain


class OverwritingWithWeights(Overwriting):
    def model(self):
        return Masking()

    def loss(self, model, batch):
        return model(batch).float().square().mean()


@pytest.mark.matrix(but=["colossalai_gemini*cpu*"])
@pytest.mark.parametrize("recipe", [Overwriting, OverwritingWithWeights])
@over(ranks=[2], keep=engines("32", "16"))
def test_writes_to_activations_are_kept(train, cell, ranks, recipe):
    job = [*using(recipe), *SETTINGS, "optimizer.lr=0.01"]
    run, plain = train(*job, *cell.overrides(), ranks=ranks), train(*job)
    assert run.column("loss") == pytest.approx(plain.column("loss"), cell.tolerance)
    start = recipe().model().state_dict()
    assert update_error(run.weights, plain.weights, start) < 3 * cell.tolerance
