import pytest

from launcher.base.errors import Unsupported
from tests.support.ranks import plan_for


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ("optimizer._target_=torch.optim.LBFGS", "closure"),
        ("optimizer._target_=torch.optim.Adam precision=16-true", "optimizer.eps"),
    ],
)
def test_optimizers_that_would_be_silently_wrong_are_refused(overrides, cause):
    with pytest.raises(Unsupported, match=cause):
        plan_for("optimizer=custom", *overrides.split())
