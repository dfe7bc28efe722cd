import pytest

from launcher import phase
from launcher.base.errors import Failure
from tests import recipes
from tests.hazards import using
from tests.training.checkpointing.test_recipe_state import SHORT


class Periodic(recipes.Stack):
    @phase("0", "1")
    def fit(self, model, batch):
        return self.loss(model, batch)

    @phase("5", every=3)
    def tune(self, model, batch):
        return self.loss(model, batch)["loss"] * next(model[1].linear.parameters()).detach().norm()


def test_phase_is_checked_the_first_time_that_it_runs(train):
    with pytest.raises(Failure, match=r"1\.linear\.weight is used outside"):
        train(
            *using(Periodic),
            "+recipe.width=256",
            *SHORT,
            "train.steps=3",
            "strategy=deepspeed",
            "strategy.stage=3",
            ranks=2,
        )
