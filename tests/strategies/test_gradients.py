import pytest
import torch

from launcher.strategies.gradients import sum_of_squares


def test_norm_of_a_large_gradient_does_not_depend_on_its_sharding():
    gradient = torch.randn(20_000_003, generator=torch.Generator().manual_seed(0))
    exact = gradient.double().square().sum().item()
    for parts in (1, 3):
        got = sum_of_squares(gradient.chunk(parts), gradient.device).item()
        assert got == pytest.approx(exact, rel=1e-6)
