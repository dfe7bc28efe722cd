"""How many device reads and collectives the launcher adds to a step."""

import sys
from collections import Counter

import pytest
import torch

from launcher.distributed import world
from tests import recipes
from tests.hazards import using
from tests.support.cells import engines, over

pytestmark = pytest.mark.slow

READS = ("item", "tolist", "numpy", "__bool__", "__float__", "__int__")
COLLECTIVES = ("all_reduce", "all_gather", "all_gather_object", "broadcast", "gather_object")


class Counting(recipes.Line):
    """Counts the launcher's own reads of tensors and collectives, from step 11 to step 15."""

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
            for name in COLLECTIVES:
                self.count(torch.distributed, name, "collectives")
            self.count(world, "all_gather_into", "collectives")
        while self.step == 15 and self.undo:
            owner, name, original = self.undo.pop()
            setattr(owner, name, original) if original else delattr(owner, name)
        return {
            **super().loss(model, batch),
            **{k: self.calls[k] / 4 for k in ("reads", "collectives")},
        }


class Weighing(Counting):
    def weight(self, batch):
        return len(batch[0])


@pytest.mark.parametrize(("recipe", "extra"), [(Counting, 0), (Weighing, 1)])
@over(ranks=[1, 2], keep=engines("32", "16"))
def test_step_makes_one_device_read_and_the_expected_collectives(train, cell, ranks, recipe, extra):
    run = train(
        *using(recipe),
        *cell.overrides(),
        "train.steps=15",
        "train.batch_size=4",
        "train.log_every=15",
        "checkpoint.every_minutes=null",  # on a busy machine, a save would be counted too
        ranks=ranks,
    )
    # With a custom `weight`, the ranks have to exchange their totals.
    assert run.column("reads")[-1] == 1 + extra * (ranks > 1)
    most = 1 + extra * (cell.strategy != "ddp") if ranks > 1 else 0
    assert run.column("collectives")[-1] == most
