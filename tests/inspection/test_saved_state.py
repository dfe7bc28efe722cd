"""State that is easy to miss: changes that keep a sum, long lists, class attributes, secrets."""

import numpy as np
import pytest
import torch
from torch.utils.data import TensorDataset

from launcher import after_step
from launcher.distributed.world import World
from launcher.worker.recipes import open_sources
from tests.hazards import Hazard, using
from tests.recipes import Line
from tests.support.ranks import plan_for
from tests.support.results import assert_identical

pytestmark = pytest.mark.slow

SHORT = ["train.steps=8", "train.batch_size=6", "optimizer=sgd", "optimizer.lr=0.1"]


class Tally:
    count = 0


class Subtle(Hazard):
    level = 1.0

    def __init__(self):
        super().__init__()
        Tally.count, Subtle.level = 0, 1.0  # as in a new process
        self.mask, self.priorities = torch.tensor([1.0, 0.0]), np.zeros(500_000)
        self.seen, self.rows = [], [torch.zeros(1) for _ in range(300)]

    @after_step("gain")
    def change(self, model):
        self.mask = self.mask.flip(0) if self.step == 1 else self.mask
        self.priorities[5] += 1
        self.rows[7] += 1
        self.seen += [1.0] * 8000
        Tally.count += 1
        Subtle.level *= 0.9

    def loss(self, model, batch):
        counts = self.priorities[5] + float(self.rows[7]) + Tally.count + len(self.seen) / 8000
        errors = (model(batch[0]) - self.level * batch[1] - 0.01 * counts).square()
        return (errors * self.mask.to(errors.device)).mean()


def test_a_resume_restores_changes_that_a_sum_or_a_sample_would_miss(train):
    arguments = [*using(Subtle), *SHORT]
    whole, stopped = train(*arguments), train(*arguments, stop_after=4)
    assert_identical(train(*arguments, resume=stopped).weights, whole.weights)


@pytest.mark.cpu_only
@pytest.mark.parametrize("source", ["self.token", "os.environ['OTHER_API_KEY']"])
def test_a_token_in_saved_state_stays_out_of_the_checkpoint_and_comes_back(cli, source):
    cli.write(
        "mine.py",
        f"""
import os
from launcher import after_step
from tests.recipes import Line

class Calling(Line):
    def __init__(self, token):
        super().__init__()
        self.token = token
        self.session = {{"calls": 0, "auth": "Bearer " + {source}}}

    @after_step
    def call(self, model):
        assert self.session == {{"calls": self.step - 1, "auth": "Bearer " + {source}}}
        self.session["calls"] += 1
""",
    )
    secrets = {"MINE": "first-s3cret", "OTHER_API_KEY": "second-s3cret"}
    recipe = ["recipe=line", "recipe._target_=mine.Calling", "+recipe.token=${oc.env:MINE}"]
    run = cli.train("run", *recipe, "train.steps=2", **secrets)
    cli("resume", "run", "train.steps=4", **secrets).expect(0)
    manifests = [path.read_text() for path in run.path.glob("checkpoints/*/manifest.json")]
    assert len(manifests) == 2 and all("Bearer" in m and "s3cret" not in m for m in manifests)


class Noisy(TensorDataset):
    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return 3 * (x + 0.3 * torch.randn(4)), y


@pytest.mark.parametrize("seed", range(3))
def test_held_out_data_is_no_copy_of_training_data_that_is_augmented(seed):
    recipe = Line()
    recipe.train_data = lambda: Noisy(torch.randn(128, 4), torch.randint(3, [128]))
    recipe.eval_data = lambda: TensorDataset(torch.randn(64, 4), torch.randint(3, [64]))
    plan, alone = plan_for("recipe=line", f"seed={seed}"), World(0, 1, torch.device("cpu"))
    source, held_out = open_sources(plan, recipe, alone)
    assert not torch.isin(held_out[""].data.tensors[0], source.data.tensors[0]).all(1).any()
