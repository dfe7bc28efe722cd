"""A large buffer is copied and broadcast only if it changes."""

import os

import pytest
import torch

from tests.hazards import using
from tests.recipes import Line
from tests.support.results import assert_identical

pytestmark = pytest.mark.slow

WRITES = {
    "never": lambda model, value: None,
    "in_place": lambda model, value: model.table.add_(value),
    "data": lambda model, value: model.table.data.add_(value),
    "assigned": lambda model, value: setattr(model.table, "data", model.table + value),
    "rebound": lambda model, value: setattr(model, "table", model.table + value),
    "detached": lambda model, value: model.table.detach().add_(value),
    "numpy": lambda model, value: model.table.numpy().__iadd__(value),
}


class Tabled(Line):
    """On step `at`, each rank in `ranks` adds its own number to a table that the loss reads."""

    def __init__(self, length, how="never", at=7, ranks=(0, 1), poison=None):
        super().__init__(size=24, poison=poison)
        self.length, self.how, self.at, self.ranks = length, how, at, ranks

    def model(self):
        model = super().model()
        model.register_buffer("table", torch.zeros(self.length))
        return model

    def loss(self, model, batch):
        if model.training and self.step == self.at and int(os.environ["RANK"]) in self.ranks:
            WRITES[self.how](model, 1.0 + int(os.environ["RANK"]))
        return super().loss(model, [batch[0] + model.table[:4], *batch[1:]])


@pytest.mark.matrix(but=["in_place", "numpy", "ranks", "poison"])
@pytest.mark.parametrize(
    "settings",
    [
        *(f"how={how}" for how in WRITES if how not in ("never", "detached")),
        "how=data ranks=[1]",
        "how=data at=9",  # the save and the evaluation come next
        "how=data at=9 poison=9",
    ],
)
def test_large_buffer_that_changes_late_behaves_like_a_small_one(train, hardware, settings):
    if hardware == "cuda":  # whose memory NumPy cannot share
        settings = settings.replace("numpy", "detached")
    arguments = [*using(Tabled), "train.steps=9", "train.batch_size=24", "checkpoint.every=3"]
    arguments += [f"+recipe.{setting}" for setting in settings.split()]
    small, large = (train(*arguments, f"+recipe.length={n}", ranks=2) for n in (4, 1 << 17))
    assert_identical({**large.weights, "table": large.weights["table"][:4]}, small.weights)
    assert large.column("eval_loss") == small.column("eval_loss")
    assert small.weights["table"][0] == (0 if "[1]" in settings or "poison" in settings else 1)


def is_still_shared(strategy):
    return torch._C._is_cow_tensor(strategy.module.module.model.table)


def test_constant_buffer_is_never_copied_by_saves_or_evaluations(train):
    arguments = [*using(Tabled), "train.steps=6", "checkpoint.every=2", "train.eval_every=2"]
    run = train(*arguments, f"+recipe.length={1 << 17}", ranks=2, measure=is_still_shared)
    assert run.measured == [[True] * 6] * 2  # a broadcast would have written to rank 1's
    assert not run.weights["table"].any()
