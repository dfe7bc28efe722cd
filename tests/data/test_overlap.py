"""Randomly drawn evaluation data does not overlap the training data."""

import numpy as np
import pytest
import torch
from torch.utils.data import TensorDataset, random_split

from tests import recipes


def rows(count):
    return TensorDataset(torch.randn(count, 4), torch.randn(count, 2), torch.arange(count))


def blobs(count):
    x = torch.cat([torch.randn(count, 4), torch.randn(count, 4) + 3])[torch.randperm(2 * count)]
    return TensorDataset(x, x[:, :2].sign(), torch.arange(2 * count))


def halves():
    x, teacher = torch.randn(60, 4), torch.randn(4, 2)
    return random_split(TensorDataset(x, x @ teacher, torch.zeros(60)), [40, 20])


def masked():
    points, is_training = recipes.points(300), np.random.rand(300) < 0.7
    return [[points[int(i)] for i in np.flatnonzero(part)] for part in (is_training, ~is_training)]


DRAWN = {
    "prefix": (lambda: rows(64), lambda: rows(32)),
    "same size": (lambda: rows(8), lambda: rows(8)),
    "shuffled": (lambda: blobs(200), lambda: {"near": blobs(40), "far": rows(5)}),
    "random_split": (lambda: halves()[0], lambda: halves()[1]),
    "mask": (lambda: masked()[0], lambda: masked()[1]),
}


@pytest.mark.parametrize("way", DRAWN)
@pytest.mark.parametrize("seed", range(3))
def test_held_out_data_is_never_the_training_data(way, seed):
    from launcher.distributed.world import World
    from launcher.worker.recipes import open_sources
    from tests.support.ranks import plan_for

    recipe = recipes.Line()
    recipe.train_data, recipe.eval_data = DRAWN[way]
    plan = plan_for("recipe=line", f"seed={seed}")
    source, held_out = open_sources(plan, recipe, World(0, 1, torch.device("cpu")))
    training, *others = (
        [tuple(s[0].tolist()) for s in each.data] for each in (source, *held_out.values())
    )
    assert set(training).isdisjoint(sample for each in others for sample in each)
    if way == "random_split":  # both parts have the same teacher
        assert torch.equal(source.data.dataset.tensors[1], held_out[""].data.dataset.tensors[1])
