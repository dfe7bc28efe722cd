import random

import pytest
import torch

from launcher import gather
from launcher.strategies import DDP
from tests import hazards, recipes
from tests.hazards import using

pytestmark = pytest.mark.slow

FAULTY = """
from launcher.strategies import DDP

class ClipsTwiceAsHard(DDP):
    def step(self, clip):
        return super().step(lambda optimizer, norm: clip(optimizer, 2 * norm))

class DoublesTheGradient(DDP):
    def backward(self, loss, last):
        super().backward(2 * loss, last)
"""


def verdicts(result):
    rows = result.out.split("\n\n")[1].splitlines()[1:]
    return {tuple(row.split()[:2]): row.split()[-1] for row in rows}


@pytest.mark.matrix
def test_verify_tries_every_installed_strategy_and_dropout_passes(cli):
    result = cli("verify", "recipe=line", "recipe._target_=tests.recipes.Dropped").expect(0)
    found = verdicts(result)
    assert len(found) == 25 and set(found.values()) == {"ok"}
    assert "left out: strategy=hpu_parallel" in result.out
    assert not (cli.folder / "outputs").exists()


@pytest.mark.matrix
def test_batch_norm_passes_on_two_ranks(cli):
    narrowed = ["strategy=ddp,fsdp,colossalai", "precision=32,bf16", "hardware.devices=2"]
    found = verdicts(cli("verify", "recipe=digits", *narrowed).expect(0))
    assert list(found.values()) == ["ok"] * 6


@pytest.mark.matrix(but=["ClipsTwiceAsHard"])
@pytest.mark.parametrize("plugin", ["ClipsTwiceAsHard", "DoublesTheGradient"])
def test_wrong_plugin_is_caught(cli, plugin):
    cli.write("faulty.py", FAULTY)
    cli.write("conf/strategy/faulty.yaml", f"_target_: faulty.{plugin}")
    result = cli("verify", "recipe=line", "strategy=ddp,faulty", "precision=32,bf16").expect(1)
    assert list(verdicts(result).values()) == ["ok", "ok", "MISS", "MISS"]


@pytest.mark.cpu_only
def test_verify_is_refused_when_no_case_can_run(cli):
    cli("verify", "strategy=colossalai_gemini", "precision=32").refused("Gemini keeps")
    cli("verify", "recipe.text=absent").refused("no such file")


class Coupled(recipes.Line):
    def loss(self, model, batch):
        scores = model(batch[0]) @ batch[1].T
        return torch.nn.functional.cross_entropy(
            scores, torch.arange(len(scores)).to(scores.device)
        )


class Unweighted(recipes.Line):
    def loss(self, model, batch):
        kept = batch[0][:, 0] > 0
        kept[0] = True
        return torch.nn.functional.mse_loss(model(batch[0])[kept], batch[1][kept])


class Summed(recipes.Line):
    def loss(self, model, batch):
        return torch.nn.functional.mse_loss(model(batch[0]), batch[1], reduction="sum")


class Centred(hazards.Hazard):
    def model(self):
        model = super().model()
        model.register_buffer("centre", torch.zeros(4))
        return model

    def loss(self, model, batch):
        if model.training:
            model.centre.lerp_(batch[0].mean(0), 0.5)
        return super().loss(model, batch)


class CoupledWithNorm(Coupled, recipes.Normed):
    pass


class Miscounted(recipes.Line):
    """Only its evaluation depends on the split."""

    def loss(self, model, batch):
        return {**super().loss(model, batch), "rows": len(batch[0])}


ONE_WAY = ["strategy=ddp", "precision=32", "train.batch_size=8"]


@pytest.mark.matrix(but=["Coupled-", "Centred", "Miscounted"])
@pytest.mark.parametrize(
    ("recipe", "phrases"),
    [
        (Coupled, ["couples the samples", "gather"]),
        (CoupledWithNorm, ["couples the samples"]),
        (Unweighted, ["weight(batch)"]),
        (Summed, ["is not a mean"]),
        (Centred, ["centre is off by", "The loss changes centre"]),
        (Miscounted, ["eval_rows is 2.6, not 5", "Only the evaluation"]),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_recipe_that_depends_on_the_split_is_caught_even_from_one_rank(cli, recipe, phrases):
    result = cli("verify", *using(recipe), *ONE_WAY).expect(1)
    assert "MISS: strategy=ddp precision=32 (ranks)" in result.out
    assert [phrase for phrase in phrases if phrase not in result.out] == []


class Noisy(recipes.Line):
    def loss(self, model, batch):
        return super().loss(model, (batch[0] + torch.randn_like(batch[0]), *batch[1:]))


@pytest.mark.matrix(but=["Normed"])
@pytest.mark.parametrize(
    ("recipe", "phrase"), [(recipes.Normed, "BatchNorm's"), (Noisy, "random draws")]
)
def test_allowed_split_dependence_is_reported_and_passes(cli, recipe, phrase):
    result = cli("verify", *using(recipe), *ONE_WAY, "train.micro_batch_size=4").expect(0)
    assert phrase in result.out and "as the manual allows" in result.out


class NoisyAroundTheMean(recipes.Line):
    def loss(self, model, batch):
        out = model(batch[0] + torch.randn_like(batch[0]))
        return torch.nn.functional.mse_loss(out - 2 * gather(out).mean(0).tanh(), batch[1])


def test_reference_is_exact_for_a_loss_that_mixes_local_and_gathered_rows(cli):
    split = [*ONE_WAY, "train.micro_batch_size=4"]
    assert "random draws" in cli("verify", *using(NoisyAroundTheMean), *split).expect(0).out


class Counting(recipes.Line):
    """Counts its calls in `when`, and trains by that count."""

    def __init__(self, when):
        super().__init__()
        self.when, self.calls = when, 0

    def loss(self, model, batch):
        self.calls += model.training == (self.when == "training")
        return super().loss(model, (batch[0] + self.calls, *batch[1:]))


class Collecting(recipes.Line):
    """Trains by how many objects it has, which no checkpoint can hold."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def loss(self, model, batch):
        self.calls += [object()] * model.training
        return super().loss(model, (batch[0] + len(self.calls), *batch[1:]))


class Forgetful(torch.optim.SGD):
    steps = 0

    def step(self):
        self.steps += 1
        for group in self.param_groups:
            group["lr"] /= self.steps
        super().step()


@pytest.mark.parametrize(
    ("arguments", "question", "phrase"),
    [
        ([*using(Counting), "+recipe.when=evaluation"], "evaluating", "if model.training"),
        (using(Collecting), "resuming", "self.calls changes in training"),
        (["recipe=line", f"optimizer._target_={__name__}.Forgetful"], "resuming", "state_dict()"),
    ],
)
def test_training_that_an_evaluation_or_a_resume_changes_is_caught(
    cli, arguments, question, phrase
):
    result = cli("verify", "optimizer=sgd", *arguments, *ONE_WAY).expect(1)
    assert f"MISS: strategy=ddp precision=32 ({question})" in result.out and phrase in result.out
    assert result.out.count("MISS: strategy=ddp precision=32 (evaluating)") == (
        question == "evaluating"
    )


class Spoiling(DDP):
    def settle(self):
        self.parameters["frozen.weight"].data.add_(1e-3)


def test_frozen_weight_is_compared_too(cli):
    result = cli("verify", "recipe=tangle", f"strategy._target_={__name__}.Spoiling", *ONE_WAY)
    assert "frozen.weight has changed, and should not have" in result.expect(1).out


class Unrepeatable(recipes.Line):
    def loss(self, model, batch):
        noise = batch[1].new_tensor([random.SystemRandom().random() for _ in batch[1].flatten()])
        return super().loss(model, [batch[0], batch[1] + 1e-4 * noise.view_as(batch[1]), batch[2]])


@pytest.mark.gpu_only
def test_small_nondeterminism_passes_on_a_gpu(cli):
    result = cli("verify", *using(Unrepeatable), *ONE_WAY, "optimizer=sgd", "optimizer.lr=0.1")
    assert "evaluating" in result.expect(0).out and "MISS" not in result.out


@pytest.mark.cpu_only  # on a GPU, the same job may well give other bits each time
def test_nondeterministic_recipe_is_reported_as_unclear_and_fails(cli):
    result = cli(
        "verify", *using(Unrepeatable), *ONE_WAY, "optimizer=sgd", "optimizer.lr=1"
    ).expect(1)
    assert "UNCLEAR" in result.out and "another result each time" in result.out


@pytest.mark.matrix(but=["Duel"])
@pytest.mark.parametrize("recipe", ["Duel", "Experts", "Coupled", "Counted"])
def test_verify_supports_phases_experts_gather_and_weighted_terms(cli, recipe):
    target = ["recipe=line", f"recipe._target_=tests.research.{recipe}", "train.batch_size=7"]
    way = ["strategy=fsdp", "precision=32", "train.micro_batch_size=2", "train.ema=0.5"]
    assert "1 of 1 match" in cli("verify", *target, *way, "train.shuffle=false").expect(0).out
