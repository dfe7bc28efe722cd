"""Random generators that a recipe or its data set owns."""

import random

import numpy as np
import pytest
import torch
from torch.utils.data import Dataset, IterableDataset

from tests import recipes
from tests.hazards import using
from tests.support.results import assert_identical
from tests.training.checkpointing.test_recipe_state import SHORT, Schedule


class Augmented(Dataset):
    def __init__(self, seed):
        self.points, self.transform = recipes.points(28), Schedule()
        self.transform.numpy = np.random.default_rng(seed)
        self.others = [random.Random(seed), np.random.RandomState(seed)]

    def __len__(self):
        return len(self.points)

    def __getitem__(self, index):
        x, y, number = self.points[index]
        return x + self.transform.numpy.random() + sum(g.random() for g in self.others), y, number


class Shuffled(IterableDataset):
    def __init__(self, seed):
        self.order = random.Random(seed)

    def __iter__(self):
        return (recipes.points(20)[i] for i in self.order.sample(range(20), 20))


class Drawing(recipes.Line):
    def __init__(self, kind, own_seed=1):
        super().__init__()
        self.kind, self.own_seed = kind, own_seed
        self.generator = torch.Generator().manual_seed(3)

    def train_data(self):
        return {"indexed": Augmented, "stream": Shuffled}[self.kind](self.own_seed)

    def loss(self, model, batch):
        noise = torch.randn(batch[1].shape, generator=self.generator).to(batch[1].device)
        return super().loss(model, [batch[0], batch[1] + noise, batch[2]])


@pytest.mark.parametrize("kind", ["indexed", "stream"])
def test_own_generators_give_the_same_result_on_any_world_size_and_after_a_resume(train, kind):
    arguments = [*using(Drawing), f"+recipe.kind={kind}", *SHORT, "train.micro_batch_size=3"]
    whole, stopped = train(*arguments), train(*arguments, stop_after=6)
    assert_identical(train(*arguments, resume=stopped).weights, whole.weights)
    torch.testing.assert_close(train(*arguments, ranks=2).weights, whole.weights)
    assert train(*arguments, "+recipe.own_seed=2").column("loss") != whole.column("loss")
    assert whole.record["notices"] == []


def test_unseeded_generator_is_the_same_on_all_ranks_and_after_a_resume(train):
    arguments = [*using(Drawing), "+recipe.kind=stream", "+recipe.own_seed=null", *SHORT]
    whole = train(*arguments, "checkpoint.every=5", ranks=2)
    start = f"checkpoint.load='{whole.path}/checkpoints/step-000005'"
    assert_identical(train(*arguments, start, ranks=2).weights, whole.weights)
