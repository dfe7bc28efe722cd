"""What each kind of activation checkpointing keeps, and what it computes again."""

from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from launcher import Refusal
from launcher.model.activation_checkpointing import checkpoint_activations


def blocks():
    torch.manual_seed(0)
    parts = (lambda: nn.Linear(64, 64), nn.GELU, lambda: nn.LayerNorm(64), nn.SiLU) * 2
    return nn.Sequential(*(nn.Sequential(*(make() for make in parts)) for _ in range(4)))


def measured(setting):
    """The bytes that a forward pass leaves for the backward pass, its FLOPs, and the gradients."""
    model, x = blocks(), torch.ones(512, 64)
    if setting:
        checkpoint_activations(list(model), setting, nullcontext)
    with torch.profiler.profile(profile_memory=True) as profile:
        loss = model(x).sum()
    kept = sum(event.self_cpu_memory_usage for event in profile.events())
    with FlopCounterMode(display=False) as counter:
        loss.backward()
    return kept / x.nbytes, counter.get_total_flops(), [p.grad for p in model.parameters()]


def test_each_kind_trades_memory_for_time_as_it_says():
    kept, flops, gradients = zip(*map(measured, (False, 2, "selective", True)), strict=True)
    assert kept == pytest.approx([31, 17, 11, 3], abs=1.5)  # in activations of one layer
    assert flops[0] == flops[2] < flops[1] < flops[3]
    for own in gradients[1:]:
        assert all(map(torch.equal, own, gradients[0]))


def test_selective_survives_a_second_backward_pass():
    def penalty(model):
        x = torch.ones(3, 64, requires_grad=True)
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), model[0][0].weight)[0]

    checkpoint_activations(list(model := blocks()), "selective", nullcontext)
    assert torch.equal(penalty(model), penalty(blocks()))


def test_interval_that_takes_no_block_is_refused():
    with pytest.raises(Refusal, match="the model has only 4"):
        checkpoint_activations(list(blocks()), 5, nullcontext)


class Leaking(nn.Module):
    def __init__(self, bias):
        super().__init__()
        self.first, self.second = nn.Linear(4, 4, bias), nn.Linear(4, 4, bias)

    def forward(self, x):
        hidden = self.first(x)
        return hidden, self.second((2 * hidden).sin())


@pytest.mark.parametrize("bias", [True, False])
def test_selective_recomputes_a_product_that_the_caller_writes_to(bias):
    def gradient(setting):
        torch.manual_seed(0)
        block = Leaking(bias)
        if setting:
            checkpoint_activations([block], setting, nullcontext)
        hidden, skip = block(torch.randn(2, 3, 4))
        hidden += skip
        return torch.autograd.grad(hidden.square().sum(), block.first.weight)[0]

    assert torch.equal(gradient("selective"), gradient(False))
