import pytest
import torch

from launcher.precision import LossScaler
from tests import recipes


class FixedScaler(LossScaler):
    def update(self, overflowed):
        self.scale = 3.0


def test_scaler_can_be_swapped(train):
    swap = f"precision.scaler._target_={__name__}.FixedScaler"
    run = train("recipe=line", "precision=16", "precision.initial_scale=8", swap, "train.steps=3")
    assert run.column("loss_scale") == [8, 3, 3]


class Watched(recipes.Normed):
    def model(self):
        model = super().model()
        self.built_in = {parameter.element_size() for parameter in model.parameters()}
        return model

    def loss(self, model, batch):
        (size,) = self.built_in
        return {**super().loss(model, batch), "bytes": size}


@pytest.mark.parametrize(("half_init", "size"), [("true", 2), ("false", 4)])
def test_half_init_builds_half_weights_and_leaves_buffers(train, half_init, size):
    recipe = ["recipe=normed", f"recipe._target_={__name__}.Watched", "train.steps=2"]
    run = train(*recipe, "precision=bf16-true", f"precision.half_init={half_init}")
    assert run.column("bytes") == [size] * 2
    assert run.weights["1.weight"].dtype == torch.bfloat16
    assert run.weights["0.1.running_var"].dtype == torch.float32


@pytest.mark.parametrize(
    ("precision", "cast", "seen"), [("bf16", "true", "bfloat16"), ("bf16-true", "false", "float32")]
)
def test_cast_inputs_sets_the_dtype_of_the_models_inputs(train, precision, cast, seen):
    # The recipe asserts the dtype that its model sees.
    arguments = ["recipe=tangle", f"+recipe.inputs_as={seen}", f"precision={precision}"]
    run = train(*arguments, f"precision.cast_inputs={cast}", "train.steps=1")
    assert run.record["state"] == "completed"
