"""A key in a recipe's parameter groups that the optimizer does not declare."""

import pytest
import torch

from launcher.base.notices import collecting
from launcher.optim.factory import OptimizerFactory
from launcher.records.settings import OptimizerSettings


class ThirdParty(torch.optim.SGD):
    pass


@pytest.mark.parametrize(
    ("target", "expected"),
    [
        ("torch.optim.SGD", "SGD has no setting use_muon, weight_decy,"),
        (f"{__name__}.ThirdParty", "ThirdParty declares no setting weight_decy,"),
    ],
)
def test_a_mistyped_group_setting_gets_a_notice(target, expected):
    groups = [{"params": ["w"], "weight_decy": 0.1, "use_muon": True, "name": "label"}]
    settings = OptimizerSettings(key="optimizer", node={"_target_": target})
    with collecting([]) as notices:
        OptimizerFactory(settings, groups, fuse=False)({"w": torch.nn.Parameter(torch.zeros(1))})
    (notice,) = notices
    assert notice.startswith(expected)
