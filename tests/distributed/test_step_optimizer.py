"""The direct call of fused Adam's kernel, against torch's own `step`."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from launcher.distributed.torch_internals.optimizers import step_optimizer

OPTIONS = st.fixed_dictionaries(
    {
        "weight_decay": st.sampled_from([0, 0.1]),
        "maximize": st.booleans(),
        "amsgrad": st.booleans(),
        "fused": st.booleans(),
    }
)


def stepped(step, kind, options, idle):
    torch.manual_seed(0)
    weights = [torch.randn(5, dtype=dtype) for dtype in (torch.float32, torch.bfloat16) * 2]
    optimizer = kind([{"params": weights[:3]}, {"params": weights[3:], "lr": 0.1}], **options)
    for number, left_out in enumerate(idle):
        for place, weight in enumerate(weights):
            weight.grad = None if place in left_out else torch.randn_like(weight)
        if options["fused"]:
            optimizer.grad_scale = torch.tensor(1.5 + number)
        step(optimizer)
    return weights, optimizer.state_dict()["state"]


@given(
    st.sampled_from([torch.optim.Adam, torch.optim.AdamW]),
    OPTIONS,
    st.lists(st.sets(st.integers(0, 3)), min_size=3, max_size=5),
)
def test_step_optimizer_matches_torch_bit_for_bit(kind, options, idle):
    ours, torchs = (stepped(s, kind, options, idle) for s in (step_optimizer, lambda o: o.step()))
    torch.testing.assert_close(ours, torchs, rtol=0, atol=0)


@pytest.mark.parametrize("register", ["register_step_pre_hook", "register_step_post_hook"])
def test_hooks_see_every_step(register):
    weight, calls = torch.zeros(2), []
    optimizer, weight.grad = torch.optim.AdamW([weight], fused=True), torch.ones(2)
    getattr(optimizer, register)(lambda *_: calls.append(1))
    for _ in range(3):
        step_optimizer(optimizer)
    assert len(calls) == 3
