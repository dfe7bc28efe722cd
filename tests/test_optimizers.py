"""The shipped optimizers."""

import pytest
import torch
from torch import nn

from launcher.optimizers import Muon
from tests.support.results import update_error


@pytest.mark.parametrize("shape", [(8, 24), (24, 8)])
@pytest.mark.parametrize("adjust", ["original", "match_rms_adamw"])
def test_muon_matches_torchs_within_bf16_rounding(shape, adjust):
    torch.manual_seed(0)
    start = torch.randn(shape)
    weights = [nn.Parameter(start.clone()) for _ in range(2)]
    options = {"lr": 0.1, "weight_decay": 0.1, "adjust_lr_fn": adjust}
    optimizers = [Muon(weights[:1], **options), torch.optim.Muon(weights[1:], **options)]
    for gradient in torch.randn(4, *shape):
        for weight, optimizer in zip(weights, optimizers, strict=True):
            weight.grad = gradient.clone()
            optimizer.step()
    assert update_error(*({"w": w} for w in (*weights, start))) < 3e-2
