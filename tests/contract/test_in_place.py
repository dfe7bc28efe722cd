"""An activation that is changed in place stays changed, under each engine."""

import pytest
import torch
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


@pytest.mark.matrix(but=["colossalai_gemini*cpu"])
@over(ranks=[2], keep=engines("32", "16"))
def test_writes_to_activations_are_kept(train, cell, ranks):
    job = [*using(Overwriting), *SETTINGS, "optimizer.lr=0.01"]
    run, plain = train(*job, *cell.overrides(), ranks=ranks), train(*job)
    assert run.column("loss") == pytest.approx(plain.column("loss"), cell.tolerance)
    assert update_error(run.weights, plain.weights, network().state_dict()) < 3 * cell.tolerance
