import torch

from launcher import gather


def test_outside_a_run_gather_gives_its_arguments():
    one, other = torch.zeros(1), torch.ones(1)
    assert gather(one) is one and gather(one, other) == (one, other)
