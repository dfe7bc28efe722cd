"""The checks and changes that a recipe and its model go through at set-up."""

import pytest
import torch
from torch import nn

from launcher import Refusal
from launcher.strategies import DDP
from tests import recipes
from tests.support.plain import Setting, plain_run
from tests.support.results import assert_identical, update_error


def using(recipe):
    return ["recipe=line", f"recipe._target_={__name__}.{recipe.__name__}"]


class Clashing(recipes.Line):
    def __init__(self, name, value):
        super().__init__()
        setattr(self, name, nn.MSELoss() if value == "criterion" else value)


@pytest.mark.parametrize("clash", ["model=resnet", "weight=2.0", "loss=criterion", "blocks=4"])
def test_attribute_that_shadows_a_recipe_method_is_refused(train, clash):
    name, value = clash.split("=")
    with pytest.raises(Refusal, match=rf"sets self\.{name} .* hides the method Recipe\.{name}\(\)"):
        train(*using(Clashing), f"+recipe.name={name}", f"+recipe.value={value}")


def test_attribute_that_the_launcher_overwrites_gets_a_notice(train):
    run = train(*using(Clashing), "+recipe.name=step", "+recipe.value=0.5", "train.steps=1")
    assert "sets self.step" in run.record["notices"][0]


class Sparse(recipes.Line):
    def __init__(self, embedding=False):
        super().__init__()
        self.embedding = embedding

    def model(self):
        model = super().model()
        model[0].sparse = True  # as in sparse attention, which has dense gradients
        return model.append(nn.Embedding(2, 2, sparse=True)) if self.embedding else model


def test_only_sparse_gradients_are_refused(train):
    assert train(*using(Sparse), "train.steps=1").record["state"] == "completed"
    with pytest.raises(Refusal, match="3 has sparse gradients"):
        train(*using(Sparse), "+recipe.embedding=true")


class ChannelsLast(recipes.Line):
    def model(self):
        layers = [nn.Conv2d(2, 3, 2), nn.Flatten(), nn.Linear(3, 2)]
        return recipes.randomise(nn.Sequential(*layers)).to(memory_format=torch.channels_last)

    def loss(self, model, batch):
        images = torch.cat([batch[0], batch[0].square()], 1).view(-1, 2, 2, 2)
        loss = nn.functional.mse_loss(model(images), batch[1])
        return {"loss": loss, "kept": int(not model[0].weight.is_contiguous())}


def test_channels_last_is_kept_or_dropped_with_a_notice(train):
    arguments = [*using(ChannelsLast), *Setting("adamw").overrides()]
    expected = plain_run(ChannelsLast, Setting("adamw"))
    whole = train(*arguments, ranks=2)
    assert set(whole.column("kept")) == {1} and not whole.record["notices"]
    assert update_error(whole.weights, expected.weights, expected.initial) < 1e-5
    run = train(*arguments, ranks=2, resume=train(*arguments, ranks=2, stop_after=4))
    assert_identical(run.weights, whole.weights)

    run = train(*arguments, "strategy=colossalai", resume=train(*arguments, stop_after=4))
    assert update_error(run.weights, expected.weights, expected.initial) < 1e-5
    assert "0.weight are no longer channels_last" in run.record["notices"][0]


class Paired(DDP):
    """Two ranks get each sample, as the ranks of a tensor-parallel group would."""

    def arrange(self, world):
        return world.with_data_groups([[0, 2], [1, 3]])


@pytest.mark.slow
def test_batch_is_split_over_the_data_axis(train):
    paired = [f"strategy._target_={__name__}.Paired", "train.micro_batch_size=2"]
    run = train("recipe=tangle", *Setting().overrides(), *paired, ranks=4)
    expected = plain_run(recipes.Tangle, Setting())
    assert update_error(run.weights, expected.weights, expected.initial) < 1e-5
    assert run.column("grad_norm") == pytest.approx([row["grad_norm"] for row in expected.rows])
    arguments = ["recipe=stochastic", *Setting().overrides(), paired[0]]
    two = train(*arguments[:-1], ranks=2)  # whose dropout depends on how the batch is cut
    assert update_error(train(*arguments, ranks=4).weights, two.weights, expected.initial) < 1e-5
