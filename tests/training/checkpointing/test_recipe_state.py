"""What a recipe keeps on itself, on its modules and on its data survives a resume."""

import random
from collections import defaultdict, deque

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import Dataset, IterableDataset, TensorDataset, random_split

from launcher import after_step, context, phase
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
        if not self.is_hooked and not context.is_filler:
            self.is_hooked = bool(model.last.register_forward_hook(lambda *given: 2 * given[2]))
        shift = sum(self.recent) + 0.1 * self.counts.get(1, 0) + model.drift
        extra = (self.alias + self.teacher(batch[0].cpu())).to(batch[1].device)
        wanted = batch[1] * self.beta * self.schedule.factor + 0.1 * (shift + extra)
        return nn.functional.mse_loss(model(batch[0]) / model.temperature, wanted)


@pytest.mark.parametrize(("strategy", "ranks"), [("ddp", 1), ("fsdp", 2)])
def test_a_resume_brings_back_numbers_tensors_and_containers(train, strategy, ranks):
    arguments = [*using(Stateful), *SHORT, f"strategy={strategy}"]
    whole, stopped = train(*arguments, ranks=ranks), train(*arguments, ranks=ranks, stop_after=4)
    assert 0 < stopped.record["step"] < 8
    assert_identical(train(*arguments, ranks=ranks, resume=stopped).weights, whole.weights)
    assert whole.record["notices"] == []


def test_an_argument_that_training_has_not_changed_can_be_overridden(train):
    arguments = [*using(Stateful), *SHORT]
    resumed = train(*arguments, "+recipe.decay=0.1", resume=train(*arguments, stop_after=4))
    assert resumed.column("loss")[-1] != train(*arguments).column("loss")[-1]


def test_data_that_workers_would_not_see_change_stops_the_run(train):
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


def test_a_failed_step_leaves_no_trace_in_the_saved_state(train):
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


def test_state_that_cannot_be_saved_is_named_at_the_start(train):
    (notice,) = train(*using(Unsaveable), *SHORT, "train.steps=2").record["notices"]
    assert "self.helpers changes in training, and no checkpoint can hold it" in notice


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
def test_own_generators_give_one_result_on_any_ranks_and_across_a_resume(train, kind):
    arguments = [*using(Drawing), f"+recipe.kind={kind}", *SHORT, "train.micro_batch_size=3"]
    whole, stopped = train(*arguments), train(*arguments, stop_after=6)
    assert_identical(train(*arguments, resume=stopped).weights, whole.weights)
    torch.testing.assert_close(train(*arguments, ranks=2).weights, whole.weights)
    assert train(*arguments, "+recipe.own_seed=2").column("loss") != whole.column("loss")
    assert whole.record["notices"] == []


def test_an_unseeded_generator_is_the_same_on_all_ranks_and_after_a_resume(train):
    arguments = [*using(Drawing), "+recipe.kind=stream", "+recipe.own_seed=null", *SHORT]
    whole = train(*arguments, "checkpoint.every=5", ranks=2)
    start = f"checkpoint.load='{whole.path}/checkpoints/step-000005'"
    assert_identical(train(*arguments, start, ranks=2).weights, whole.weights)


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


class Periodic(recipes.Stack):
    @phase("0", "1")
    def fit(self, model, batch):
        return self.loss(model, batch)

    @phase("5", every=3)
    def tune(self, model, batch):
        return self.loss(model, batch)["loss"] * next(model[1].linear.parameters()).detach().norm()


def test_a_phase_is_checked_the_first_time_that_it_runs(train):
    with pytest.raises(Failure, match=r"1\.linear\.weight is used outside"):
        train(
            *using(Periodic),
            "+recipe.width=256",
            *SHORT,
            "train.steps=3",
            "strategy=deepspeed",
            "strategy.stage=3",
            ranks=2,
        )


class PutBack(Hazard):
    @after_step("gain")
    def undo(self, model):
        model.gain.copy_(Hazard().model().gain)


@pytest.mark.parametrize("strategy", ["ddp", "colossalai"])
def test_a_parameter_that_never_moves_is_named(train, strategy):
    job = [*SHORT, "train.steps=11", f"strategy={strategy}"]
    (notice,) = train(*using(PutBack), *job, ranks=2).record["notices"]
    assert notice.startswith("warning: gain has had a gradient and a learning rate above zero")
    assert train(*using(Hazard), *job, "optimizer.lr=0", ranks=2).record["notices"] == []
