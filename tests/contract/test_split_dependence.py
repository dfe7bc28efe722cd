"""Dependences on the split that are easy to miss give plain PyTorch's result, or stop the run."""

import random

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from torch.utils.data import TensorDataset

from launcher import Recipe
from launcher.base.errors import Failure
from tests.hazards import Hazard, using
from tests.recipes import randomise
from tests.support.cells import engines, over
from tests.support.plain import Setting, plain_run
from tests.support.results import update_error

pytestmark = pytest.mark.slow

SETTING = Setting(steps=4, batch_size=12)
DEPENDS = "depends on how the batch is split"


class Padded(Recipe):
    """A language model at its start, where all tokens have nearly the same loss."""

    def __init__(self, kind: str):
        self.kind = kind

    def model(self):
        return randomise(nn.Sequential(nn.Embedding(20, 8), nn.Dropout(0.0), nn.Linear(8, 20)))

    def train_data(self):
        generator = torch.Generator().manual_seed(0)
        tokens = torch.randint(20, (24, 16), generator=generator)
        is_real = torch.arange(16) < torch.randint(2, 17, (24, 1), generator=generator)
        return TensorDataset(tokens, (tokens + 1) % 20, is_real)

    def loss(self, model, batch):
        tokens, targets, is_real = batch
        scores = model(tokens).float().transpose(1, 2)
        losses, ignored = (
            functional.cross_entropy(scores, targets, reduction="none"),
            targets.where(is_real, -100),
        )
        masked = (losses * is_real).sum() / is_real.sum()
        match self.kind:
            case "masked":
                loss = masked
            case "beside_a_draw":
                loss = masked * (1 + 0.1 * random.random() + 0.1 * torch.rand(()).item())
            case "in_training":
                loss = losses.mean() + masked * model.training
            case "reentrant":
                loss = checkpoint(functional.cross_entropy, scores, ignored, use_reentrant=True)
            case "with_gradients":
                loss = (
                    functional.cross_entropy(scores, ignored)
                    if scores.requires_grad
                    else losses.mean()
                )
            case "noisy":
                loss = (losses + functional.dropout(losses.T, 0.5, model.training).T).mean()
                loss = (
                    loss
                    + model.training * losses.flatten()[torch.randperm(losses.numel())[:9]].mean()
                )
        return {"loss": loss}


def padded(kind):
    return [*using(Padded), f"+recipe.kind={kind}", *SETTING.overrides()]


@pytest.mark.matrix(but=["ddp*cuda", "fsdp*cpu", "deepspeed3*cpu", "gemini*cpu"])
@over(ranks=[2], keep=engines("bf16"))
def test_a_masked_mean_stops_the_run_at_once_in_half_precision(train, cell, ranks):
    with pytest.raises(Failure, match=DEPENDS):
        train(*padded("masked"), *cell.overrides(), ranks=ranks)
    assert train.last.rows == []


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        ("beside_a_draw", DEPENDS),
        ("in_training", f"{DEPENDS}: in training mode"),
        ("reentrant", "use_reentrant=False"),
        ("with_gradients", "only while gradients are on"),
    ],
)
def test_a_hidden_dependence_stops_the_run(train, kind, message):
    with pytest.raises(Failure, match=message):
        train(*padded(kind), "train.micro_batch_size=4")


def test_randomness_in_training_mode_does_not_stop_the_run(train):
    run = train(*padded("noisy"), "train.micro_batch_size=4")
    assert run.record["state"] == "completed" and run.record["notices"] == []


class HookedOnce(Hazard):
    is_hooked = False

    def loss(self, model, batch):
        if not self.is_hooked:
            self.is_hooked = True
            model.last.register_forward_hook(lambda module, given, output: 2 * output)
            model.gain.register_hook(lambda gradient: 3 * gradient)
        return super().loss(model, batch)


class HookedBehindAnUnseenFlag(HookedOnce):
    def __init__(self):
        super().__init__()
        self.first = iter([True])

    is_hooked = property(lambda self: not next(self.first, False), lambda self, value: None)


@pytest.mark.parametrize("recipe", [HookedOnce, HookedBehindAnUnseenFlag])
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_a_hook_that_the_first_pass_adds_runs_once(train, recipe, strategy):
    run = train(*using(recipe), *SETTING.overrides(), f"strategy={strategy}", ranks=2)
    expected = plain_run(recipe, SETTING)
    assert update_error(run.weights, expected.weights, expected.initial) < 1e-5


class Normalised(Hazard):
    def model(self):
        model = super().model()
        model.blocks.extend([nn.BatchNorm1d(6), nn.BatchNorm1d(6, momentum=None)])
        return model


@pytest.mark.parametrize(("strategy", "ranks"), [("ddp", 2), ("fsdp", 3)])
def test_running_statistics_follow_every_micro_batch_on_any_number_of_ranks(train, strategy, ranks):
    setting = Setting(steps=4, batch_size=20, micro_batch_size=4)
    run = train(*using(Normalised), *setting.overrides(), f"strategy={strategy}", ranks=ranks)
    expected = plain_run(Normalised, setting).weights
    torch.testing.assert_close(run.weights, dict(expected), rtol=1e-4, atol=1e-5)


@pytest.mark.gpu_only(simulated=True)
def test_check_under_autocast_holds_no_second_copy_of_the_weights(cli):
    job = ["recipe=stack", "+recipe.width=256", "precision=bf16", "hardware.devices=2"]
    job += ["train.steps=2", "train.batch_size=4"]
    off = ["train.exact_means=false", "train.allow_split_dependence=true"]
    checked, unchecked = cli.train("checked", *job), cli.train("unchecked", *job, *off)
    assert checked.record["peak_memory"] <= 1.01 * unchecked.record["peak_memory"]


class OnTheEdge(Padded):
    """Its activations lie halfway between two bf16 values, and the batch's size tips them over.

    Kernels do the same by chance, since they sum in another order for another size.
    """

    def __init__(self):
        super().__init__("on_the_edge")

    def model(self):
        return randomise(TippedOver(nn.Embedding(20, 8), nn.Linear(8, 20)))

    def loss(self, model, batch):
        return {"loss": model(batch[0]).float().square().mean()}


class TippedOver(nn.Sequential):
    def forward(self, tokens):
        edge = 1 + 2**-8 + 1e-6 * (-1) ** len(tokens)
        return self[1](0 * self[0](tokens).float() + edge)


@pytest.mark.matrix(but=["gemini*cpu"])
@over(ranks=[2], keep=engines("bf16"))
def test_rounding_inside_an_engine_is_not_taken_for_a_dependence(train, cell, ranks):
    run = train(*using(OnTheEdge), *SETTING.overrides(), *cell.overrides(), ranks=ranks)
    assert run.record["state"] == "completed"
