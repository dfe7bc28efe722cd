"""Profiles and counts of FLOPs are right, change nothing, and a step reads the device once."""

import sys
from collections import Counter

import pytest
import torch

from launcher.distributed import world
from tests import recipes
from tests.hazards import using
from tests.support.cells import engines, over

READS = ("item", "tolist", "numpy", "__bool__", "__float__", "__int__")
MESSAGES = ("all_reduce", "all_gather", "all_gather_object", "broadcast", "gather_object")


class Counting(recipes.Line):
    """Counts the launcher's own reads of tensors and messages, from step 11 to step 15."""

    def __init__(self):
        super().__init__(size=400)
        self.calls, self.undo = Counter(), []

    def count(self, owner, name, kind):
        original = getattr(owner, name)

        def counted(*args, **kwargs):
            caller = sys._getframe(1).f_globals["__name__"]
            self.calls[kind] += caller.startswith("launcher.") and not caller.startswith(
                "launcher.data"
            )
            return original(*args, **kwargs)

        self.undo.append((owner, name, vars(owner).get(name)))
        setattr(owner, name, counted)

    def loss(self, model, batch):
        if model.training and self.step == 11:
            for name in READS:
                self.count(torch.Tensor, name, "reads")
            for name in MESSAGES:
                self.count(torch.distributed, name, "messages")
            self.count(world, "all_gather_into", "messages")
        while self.step == 15 and self.undo:
            owner, name, original = self.undo.pop()
            setattr(owner, name, original) if original else delattr(owner, name)
        return {
            **super().loss(model, batch),
            **{k: self.calls[k] / 4 for k in ("reads", "messages")},
        }


class Weighing(Counting):
    def weight(self, batch):
        return len(batch[0])


@pytest.mark.parametrize(("recipe", "extra"), [(Counting, 0), (Weighing, 1)])
@over(ranks=[1, 2], keep=engines("32", "16"))
def test_a_step_reads_the_device_once(train, cell, ranks, recipe, extra):
    run = train(
        *using(recipe),
        *cell.overrides(),
        "train.steps=15",
        "train.batch_size=4",
        "train.log_every=15",
        ranks=ranks,
    )
    # Only the ranks can tell each other what `weight` has counted.
    assert run.column("reads")[-1] == 1 + extra * (ranks > 1)
    most = 1 + extra * (cell.strategy != "ddp") if ranks > 1 else 0
    assert run.column("messages")[-1] == most
