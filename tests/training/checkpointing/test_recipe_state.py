"""What a recipe keeps on itself, on its modules and on its data survives a resume."""

from collections import defaultdict, deque

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import Dataset

from launcher import after_step
from launcher.base.errors import Failure
from tests import recipes
from tests.hazards import Hazard, using
from tests.support.results import assert_identical

SHORT = ["train.steps=8", "train.batch_size=6", "optimizer=sgd", "optimizer.lr=0.1"]


class Schedule:
    def __init__(self):
        self.factor = 1.0


class Curriculum(Dataset):
    scale = 1.0

    def __init__(self):
        self.points, self.noise, self.reads = recipes.points(28), np.random.default_rng(), 0

    def __len__(self):
        return len(self.points)

    def __getitem__(self, index):
        x, y, number = self.points[index]
        self.reads += 1
        return x, y * self.scale, number


class Stateful(Hazard):
    def __init__(self, beta=1.0, decay=0.9):
        super().__init__()
        self.beta, self.decay, self.schedule = beta, decay, Schedule()
        self.offset = self.alias = torch.zeros(2)
        self.recent, self.counts, self.is_hooked = deque([0.0], 3), defaultdict(int), False
        self.teacher = recipes.randomise(nn.Linear(4, 2)).requires_grad_(False)

    def model(self):
        model = super().model()
        model.register_buffer("drift", torch.zeros(()), persistent=False)
        model.temperature = 1.0
        return model

    def train_data(self):
        self.data = Curriculum()
        return self.data

    @after_step("gain")
    def anneal(self, model):
        self.beta *= self.decay
        self.schedule.factor *= 0.95
        self.data.scale *= 0.9
        self.offset += model.gain.cpu()
        self.recent.append(float(model.gain.sum()))
        self.counts[self.step % 2] += 1
        self.teacher.weight.mul_(0.8)
        model.drift += 0.1
        model.temperature += 0.1

    def loss(self, model, batch):
        if not self.is_hooked:
            self.is_hooked = bool(model.last.register_forward_hook(lambda *given: 2 * given[2]))
        shift = sum(self.recent) + 0.1 * self.counts.get(1, 0) + model.drift
        extra = (self.alias + self.teacher(batch[0].cpu())).to(batch[1].device)
        wanted = batch[1] * self.beta * self.schedule.factor + 0.1 * (shift + extra)
        return nn.functional.mse_loss(model(batch[0]) / model.temperature, wanted)


@pytest.mark.parametrize(("strategy", "ranks"), [("ddp", 1), ("fsdp", 2)])
def test_resume_restores_numbers_tensors_and_containers(train, strategy, ranks):
    arguments = [*using(Stateful), *SHORT, f"strategy={strategy}"]
    whole, stopped = train(*arguments, ranks=ranks), train(*arguments, ranks=ranks, stop_after=4)
    assert 0 < stopped.record["step"] < 8
    assert_identical(train(*arguments, ranks=ranks, resume=stopped).weights, whole.weights)
    assert whole.record["notices"] == []


def test_argument_that_training_has_not_changed_can_be_overridden(train):
    arguments = [*using(Stateful), *SHORT]
    resumed = train(*arguments, "+recipe.decay=0.1", resume=train(*arguments, stop_after=4))
    assert resumed.column("loss")[-1] != train(*arguments).column("loss")[-1]


def test_changing_a_data_set_that_loader_workers_have_copied_raises(train):
    with pytest.raises(Failure, match=r"changes train\.data\.scale, and the train\.workers"):
        train(*using(Stateful), *SHORT, "train.workers=1")


class Counting(Hazard):
    """Its count is part of the loss, and moves before the pass that fails."""

    def __init__(self, fails_at=None):
        super().__init__()
        self.calls, self.fails_at = 0, fails_at

    def loss(self, model, batch):
        self.calls += model.training
        assert not (model.training and self.step == self.fails_at)
        return super().loss(model, batch)["loss"] * self.calls


@pytest.mark.gpu_too
def test_failed_step_leaves_no_trace_in_the_saved_state(train):
    with pytest.raises(RuntimeError, match="AssertionError"):
        train(*using(Counting), *SHORT, "+recipe.fails_at=6")
    resumed = train(*using(Counting), *SHORT, resume=train.last)
    assert resumed.record["first_step"] == 5
    assert_identical(resumed.weights, train(*using(Counting), *SHORT).weights)


class Unsaveable(Hazard):
    def __init__(self):
        super().__init__()
        self.helpers = []

    @after_step("gain")
    def add(self, model):
        self.helpers.append(Schedule())


def test_unsavable_state_gets_a_notice_at_the_start(train):
    (notice,) = train(*using(Unsaveable), *SHORT, "train.steps=2").record["notices"]
    assert "self.helpers changes in training, and no checkpoint can hold it" in notice
