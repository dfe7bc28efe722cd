import torch

from launcher import gather


def test_gather_returns_its_arguments_outside_a_run():
    one, other = torch.zeros(1), torch.ones(1)
    assert gather(one) is one and gather(one, other) == (one, other)
