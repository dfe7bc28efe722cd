"""The shipped schedules, against torch's and transformers' own."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import get_wsd_schedule

from launcher.schedules import Plateau, PlateauState, WarmupStableDecay


def optimizer():
    return torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1.0)


@given(st.lists(st.floats(0.1, 2) | st.just(1.0)), st.integers(0, 3), st.sampled_from([0, 0.1]))
def test_plateau_matches_reduce_lr_on_plateau(costs, patience, threshold):
    plateau, stall = Plateau(0.3, patience, threshold, final_ratio=0.01), PlateauState()
    theirs = torch.optim.lr_scheduler.ReduceLROnPlateau(
        optimizer(), factor=0.3, patience=patience, threshold=threshold, min_lr=0.01
    )
    for cost in costs:
        theirs.step(cost)
        stall = plateau.after(stall, cost)
        assert stall.ratio == pytest.approx(theirs.get_last_lr()[0])


@given(
    st.integers(0, 9),
    st.integers(0, 9),
    st.integers(1, 9),
    st.sampled_from(["linear", "cosine", "1-sqrt"]),
)
def test_wsd_matches_transformers_after_the_warm_up(warmup, stable, decay, shape):
    total = warmup + stable + decay
    ours = WarmupStableDecay(decay, shape, warmup_steps=warmup, final_ratio=0.1)
    theirs = get_wsd_schedule(optimizer(), warmup, decay, total, decay_type=shape, min_lr_ratio=0.1)
    for updates in range(warmup, total):
        assert ours.factor(updates, total) == pytest.approx(theirs.lr_lambdas[0](updates))
