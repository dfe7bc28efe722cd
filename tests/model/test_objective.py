import pytest
import torch

from launcher.base.errors import Failure
from launcher.model.objective import named_means


@pytest.mark.parametrize(
    ("result", "advice"),
    [(None, "weight"), (torch.ones(3), "shape"), ({"nll": torch.ones(())}, '"loss"')],
)
def test_loss_that_is_not_a_scalar_raises_with_advice(result, advice):
    with pytest.raises(Failure, match=advice):
        named_means(result)
