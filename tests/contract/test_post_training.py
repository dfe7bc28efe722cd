"""`@frozen`, `@rollout` and `context.sample_seeds`, under each engine and against plain PyTorch."""

import json
from functools import cache

import pytest
import torch
from torch import nn
from torch.nn import functional

from launcher import Recipe, Refusal, after_step, context, frozen, phase, rollout
from launcher.base.errors import Failure
from launcher.data.seeding import sample_seeds
from launcher.distributed.torch_internals.tensors import storage_id
from tests.contract.test_pretraining import using
from tests.recipes import randomise
from tests.support.cells import engines, over
from tests.support.results import assert_identical, update_error

pytestmark = pytest.mark.slow

SETTINGS = ["optimizer=sgd", "optimizer.lr=0.1", "optimizer.momentum=0", "scheduler=constant"]
SETTINGS += ["scheduler.warmup_steps=0", "train.clip_norm=null", "train.shuffle=false"]
SETTINGS += ["train.steps=3", "train.batch_size=5", "seed=3"]
DATA = torch.randn(22, 4, generator=torch.Generator().manual_seed(0))


def network(width=8):
    layers = (nn.Linear(4, width), nn.Tanh(), nn.Linear(width, width), nn.Linear(width, 4))
    return randomise(nn.Sequential(*layers))


class Walking(Recipe):
    """Each sample walks as far as its seed says, and the teacher labels the places on its way."""

    def __init__(self, updates=2, scale=0.5, fails_at=0):
        self.updates, self.scale, self.fails_at = updates, scale, fails_at

    def model(self):
        return network()

    @frozen
    def teacher(self):
        teacher = network(7).append(nn.Dropout(0.5))
        teacher[0].weight.data *= self.scale
        return teacher

    def train_data(self):
        return DATA[:15]

    def eval_data(self):
        return DATA[15:]

    @rollout(updates=lambda self: self.updates)
    def play(self, model, batch):
        assert not (model.training or torch.is_grad_enabled())
        return self.walk(model, batch, context.sample_seeds)

    def walk(self, model, batch, seeds):
        places = []
        for x, seed in zip(batch, seeds, strict=True):
            if context.step == self.fails_at > 0 and torch.equal(x.cpu(), DATA[9]):
                raise ValueError("the reward has failed")
            noise = torch.randn(1 + seed % 3, 4, generator=torch.Generator().manual_seed(seed))
            for step in noise.to(x.device):
                x = x + step + 0.1 * (model(x[None]) - self.teacher(x[None]))[0]
                places.append(x)
        return torch.stack(places)

    def weight(self, batch):
        assert batch.device.type == "cpu"
        return len(batch)

    def loss(self, model, batch):
        return functional.mse_loss(model(batch).float(), self.teacher(batch).float())


@cache
def by_hand():
    recipe, losses = Walking(), []
    model = recipe.model()
    initial = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    for step, batch in enumerate(recipe.train_data().split(5), start=1):
        with torch.no_grad():
            places = recipe.walk(model, batch, sample_seeds(3, step, range(5)))
        for _ in range(2):
            model.zero_grad()
            (loss := recipe.loss(model, places)).backward()
            torch.optim.SGD(model.parameters(), 0.1).step()
        losses.append(loss.item())
    places = recipe.walk(model, recipe.eval_data(), sample_seeds(3, "evaluation", range(7)))
    return losses, recipe.loss(model, places).item(), initial, model.state_dict()


def assert_as_by_hand(run, tolerance):
    losses, evaluated, initial, final = by_hand()
    assert run.weights.keys() == final.keys()
    assert update_error(run.weights, final, initial) < tolerance
    assert run.column("loss") == pytest.approx(losses, rel=tolerance)
    assert run.column("eval_loss") == pytest.approx([evaluated], rel=tolerance)


@over(ranks=[1, 2, 3], keep=lambda cell: not cell.precision.endswith("-true"))
def test_rollout_with_a_teacher_matches_plain_pytorch(train, cell, ranks):
    how = [*cell.overrides(), "train.micro_batch_size=2"]
    assert_as_by_hand(train(*using(Walking), *SETTINGS, *how, ranks=ranks), 3 * cell.tolerance)


class InTurns(Walking):
    """Its two phases train one layer each, on the same rollout."""

    @phase("0")
    def first(self, model, batch):
        return self.loss(model, batch)

    @phase("3", every=2)
    def last(self, model, batch):
        return 2 * self.loss(model, batch)


@pytest.mark.matrix(but=["fsdp*cpu"])
@over(ranks=[2], keep=lambda cell: engines("32")(cell) and cell.strategy != "colossalai_gemini")
def test_each_update_on_a_rollout_runs_the_phases_that_are_due(train, cell, ranks):
    how = [*cell.overrides(), "train.micro_batch_size=2"]
    run, recipe = train(*using(InTurns), *SETTINGS, *how, ranks=ranks), InTurns()
    model = recipe.model()
    initial = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    for step, batch in enumerate(recipe.train_data().split(5), start=1):
        with torch.no_grad():
            places = recipe.walk(model, batch, sample_seeds(3, step, range(5)))
        due = [(recipe.first, model[0]), (recipe.last, model[3])][: 2 - step % 2]
        for loss, layer in due * 2:
            model.zero_grad()
            loss(model, places).backward()
            torch.optim.SGD(layer.parameters(), 0.1).step()
    assert update_error(run.weights, model.state_dict(), initial) < 3 * cell.tolerance


SHARDED = ("fsdp", "deepspeed3", "colossalai_gemini")


def sharded(cell):
    return engines("32")(cell) and cell.strategy in SHARDED


class Counting(Walking):
    """It notes the most of the teacher that a rank holds, and counts all-gathers in a rollout."""

    @frozen
    def teacher(self):
        with torch.device("meta"):
            return nn.Sequential(
                nn.Linear(4, 64), *(nn.Linear(64, 64) for _ in range(6)), nn.Linear(64, 4)
            )

    def walk(self, model, batch, seeds):
        with torch.profiler.profile() as profile:
            places = super().walk(model, batch, seeds)
        self.collectives = sum(event.name.startswith("c10d::") for event in profile.events())
        return places

    def loss(self, model, batch):
        weights = {storage_id(p): p.untyped_storage().nbytes() for p in self.teacher.parameters()}
        means = {"held": sum(weights.values()), "collectives": self.collectives}
        return means | {"loss": super().loss(model, batch)}


@pytest.mark.matrix(but=["fsdp*cpu"])
@over(ranks=[2], keep=sharded)
def test_sharded_weights_are_gathered_once_or_all_ranks_go_together(train, cell, ranks):
    job = [*using(Counting), *SETTINGS, *cell.overrides()]
    once = train(*job, ranks=ranks)
    together = train(*job, "train.gather_for_rollout=false", ranks=ranks)
    whole = train(*using(Counting), *SETTINGS)
    assert set(once.column("collectives")) == {0} and min(together.column("collectives")) > 8
    assert max(once.column("held")) < 100 and min(whole.column("held")) > 100_000
    for run in (once, together):
        torch.testing.assert_close(run.weights, whole.weights)
        assert run.column("eval_loss") == pytest.approx(whole.column("eval_loss"), 1e-5)


@pytest.mark.matrix(but=["cpu-auto"])
@pytest.mark.parametrize("gathers", ["auto", "false"])
def test_failed_rollout_is_saved_and_a_resume_checks_the_teacher(cli, gathers):
    job = [*using(Walking), *SETTINGS, "strategy=fsdp", "hardware.devices=2", "train.log_every=1"]
    job += [f"train.gather_for_rollout={gathers}", "+recipe.fails_at=2", "hydra.run.dir=run"]
    assert "the reward has failed" in cli(*job).expect(1).err
    assert cli.run("run").step() == 1
    again = ["resume", "run", "recipe.fails_at=0", "hardware.devices=1"]
    cli(*again, "+recipe.scale=0.6").refused("the @frozen teacher has other weights")
    cli(*again).expect(0)
    assert_as_by_hand(cli.run("run"), 1e-4)


class Noisy(Walking):
    """It has no `weight`, so its loss is tried for a dependence on the split."""

    weight = Recipe.weight

    def __init__(self, is_summed=False):
        super().__init__(updates=1)
        self.is_summed = is_summed

    def walk(self, model, batch, seeds):
        generators = (torch.Generator().manual_seed(seed) for seed in seeds)
        noise = torch.stack([torch.randn(4, generator=each) for each in generators])
        return {"x": model(batch) + noise.to(batch.device)}

    def loss(self, model, batch):
        assert len(context.sample_seeds) == len(batch["x"])
        return super().loss(model, batch["x"]) * (len(batch["x"]) if self.is_summed else 1)


def test_loss_on_a_rollout_is_checked_for_its_dependence_on_the_split(train):
    job = [*using(Noisy), *SETTINGS, "train.micro_batch_size=2"]
    assert not train(*job).record["notices"]
    with pytest.raises(Failure, match="depends on how the batch is split"):
        train(*job, "recipe.is_summed=true")


@pytest.mark.matrix(but=["cpu"])
def test_verify_and_estimate_know_both(cli):
    how = ["strategy=fsdp", "hardware.devices=2", "train.batch_size=5"]
    cli("verify", *using(Walking), *how, "precision=32").expect(0)
    estimate = json.loads(cli("estimate", *using(Noisy), *how, "--json").expect(0).out)
    assert estimate["memory"]["frozen"] == sum(p.nbytes for p in network(7).parameters()) / 2
    assert "activations" not in estimate["from_formula"]


class Sharing(Walking):
    def model(self):
        return self.teacher


class Peeking(Walking):
    def loss(self, model, batch):
        return super().loss(model, batch) * self.teacher[0].weight.sum()


class Moving(Walking):
    @after_step
    def follow(self, model):
        self.teacher[0].bias.data.add_(0.1)


class Drifting(nn.Linear):
    def __init__(self, write):
        super().__init__(4, 4)
        self.write = write
        self.register_buffer("center", torch.zeros(4))

    def forward(self, x):
        if self.write == "new buffer":
            self.center = self.center + 0.1
        elif self.write == "new weight":
            self.bias = nn.Parameter(self.bias + 0.1, requires_grad=False)
        elif self.write == "data":
            self.bias.data.add_(0.1)
        elif self.write == "same values":
            self.bias.clamp_(-100, 100)
        elif context.step == 3 and (self.write == "late" or not torch.is_grad_enabled()):
            self.bias.add_(0.1)
        return super().forward(x)


class SelfChanging(Walking):
    """A block of its teacher writes to its own weight, which a sharded block would forget."""

    def __init__(self, write):
        super().__init__(updates=1)
        self.write = write

    @frozen
    def teacher(self):
        return nn.Sequential(nn.Linear(4, 4), Drifting(self.write))

    def loss(self, model, batch):
        with torch.inference_mode(self.write == "same values"):
            wanted = self.teacher(batch)
        return functional.mse_loss(model(batch), wanted.clone())


@pytest.mark.matrix(but=["cpu-fsdp"])
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_write_inside_a_frozen_block_stops_the_run(train, strategy):
    job = [*using(SelfChanging), *SETTINGS, f"strategy={strategy}"]
    train(*job, "+recipe.write=same values", ranks=2)
    for write in ("data", "late", "in the rollout", "new buffer", "new weight"):
        with pytest.raises(Failure, match=r"has changed teacher.1.(bias|center)"):
            train(*job, f"+recipe.write={write}", ranks=2)


class Remembering(Walking):
    def walk(self, model, batch, seeds):
        return model[0].bias[:4].expand(len(batch), 4)

    def loss(self, model, batch):
        return {"loss": super().loss(model, batch), "remembered": batch[0, 0]}


def test_result_that_is_a_view_of_a_weight_stays_as_it_was(train):
    run = train(*using(Remembering), *SETTINGS)
    assert run.column("remembered")[0] == network()[0].bias[0].item()


@pytest.mark.cpu_only
def test_misused_teacher_is_an_error(train):
    with pytest.raises(Refusal, match=r"shares 0.weight"):
        train(*using(Sharing), *SETTINGS)
    with pytest.raises(Failure, match=r"has changed teacher.0.bias"):
        train(*using(Moving), *SETTINGS)
    with pytest.raises(Failure, match=r"teacher.0.weight is used outside the call of its block"):
        train(*using(Peeking), *SETTINGS, "strategy=fsdp", ranks=2)


class Alone(Noisy):
    teacher = None

    def model(self):
        return nn.Sequential(nn.Linear(4, 4))

    def loss(self, model, batch):
        return model(batch["x"]).square().mean()


class Accompanied(Alone):
    @frozen
    def teacher(self):
        return nn.Linear(4, 4)


@pytest.mark.cpu_only
def test_frozen_model_does_not_change_the_others_initial_weights(train):
    assert_identical(*(train(*using(kind), *SETTINGS).weights for kind in (Alone, Accompanied)))
