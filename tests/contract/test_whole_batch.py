"""Per-item means and BatchNorm statistics are those of the global batch, or the run stops."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import TensorDataset

from launcher import context
from launcher.base.errors import Failure
from tests import recipes
from tests.hazards import using
from tests.support.cells import engines, over
from tests.support.plain import Setting, plain_run
from tests.support.results import assert_identical, update_error

SETTING = Setting(batch_size=9, steps=6)  # the fourth batch has one sample


class Tagging(recipes.Line):
    """Five positions for each sample. Samples 3 to 5 have only ignored ones."""

    first_ignored = 0

    def model(self):
        return recipes.randomise(nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3)))

    def samples(self, count, seed):
        x = torch.randn(count, 5, 4, generator=torch.Generator().manual_seed(seed))
        labels, numbers = x[..., :3].argmax(-1), torch.arange(count)[:, None]
        is_ignored = (torch.arange(5) > numbers % 4) | ((numbers >= 3) & (numbers <= 5))
        return TensorDataset(
            x, labels.masked_fill(is_ignored & (numbers >= self.first_ignored), -100)
        )

    def train_data(self):
        return self.samples(28, seed=0)

    def eval_data(self):
        return self.samples(8, seed=1)

    def loss(self, model, batch):
        return {"loss": self.mean(model(batch[0]).float(), batch[1])}

    def mean(self, scores, labels):
        return functional.cross_entropy(scores.transpose(1, 2), labels)


class ThreeTerms(Tagging):
    """Each has another denominator. One class has weight 0, and so have some micro-batches."""

    def mean(self, scores, labels):
        weighted = nn.NLLLoss(torch.tensor([0.0, 1.0, 20.0], device=scores.device))
        first = weighted(scores[:, 0].log_softmax(1), labels[:, 0].clamp(min=0))
        smooth = functional.cross_entropy(
            scores.flatten(0, 1), labels.flatten(), label_smoothing=0.1
        )
        return smooth + 0.5 * first + scores.square().mean()


class IgnoringLate(Tagging):
    """Nothing in the first two batches shows that a target can be ignored."""

    first_ignored = 20

    def __init__(self):
        super().__init__()
        self.passes = 0

    def loss(self, model, batch):
        self.passes += model.training and not context.is_filler
        return super().loss(model, batch)


class IfAny(Tagging):
    def mean(self, scores, labels):
        loss, chosen = scores.square().mean(), labels[:, 3] >= 0
        if chosen.any():
            loss = loss + functional.cross_entropy(scores[chosen, 3], labels[chosen, 3])
        return loss


class BySample(Tagging):
    """A mean of each sample's own mean is right as it is."""

    def mean(self, scores, labels):
        labels = torch.cat([labels[:, :1].clamp(min=0), labels[:, 1:]], 1)
        return sum(map(functional.cross_entropy, scores, labels)) / len(scores)


class Rescaled(Tagging):
    """So is a mean that the recipe has made one over the samples."""

    def mean(self, scores, labels):
        labels = torch.cat([labels[:, :1].clamp(min=0), labels[:, 1:]], 1)
        return super().mean(scores, labels) * (labels >= 0).sum() / len(labels)


def assert_matches_plain(run, recipe, tolerance=1e-5):
    expected = plain_run(recipe, SETTING)
    assert update_error(run.weights, expected.weights, expected.initial) < tolerance
    losses = [row["loss"] for row in expected.rows]
    logged = [math.nan if loss is None else loss for loss in run.column("loss")]
    assert logged == pytest.approx(losses, rel=10 * tolerance, nan_ok=True)
    with torch.no_grad():
        held_out = recipe().loss(expected.model.eval(), recipe().eval_data()[:])["loss"]
    assert run.record["metrics"]["eval_loss"] == pytest.approx(float(held_out), rel=10 * tolerance)


@pytest.mark.matrix(but=["fsdp*cpu-2", "deepspeed3*cpu-null", "colossalai2*cpu-2"])
@pytest.mark.parametrize("micro", ["null", 2])
@over(ranks=[3], keep=engines("32", "16"))
def test_class_losses_are_means_over_the_whole_batch(train, cell, ranks, micro):
    arguments = [*SETTING.overrides(), *cell.overrides(), f"train.micro_batch_size={micro}"]
    assert_matches_plain(
        train(*using(ThreeTerms), *arguments, ranks=ranks), ThreeTerms, cell.tolerance
    )


@pytest.mark.matrix(but=["deepspeed2*cpu", "colossalai2*cpu", "fsdp*cpu"])
@over(ranks=[2], keep=engines("32", "16"))
def test_step_that_first_ignores_a_target_is_run_again(train, cell, ranks):
    arguments = [*using(IgnoringLate), *SETTING.overrides(), *cell.overrides()]
    run = train(*arguments, ranks=ranks)
    assert_matches_plain(run, IgnoringLate, cell.tolerance)
    assert not any(run.column("skipped"))
    resumed = train(*arguments, ranks=ranks, resume=train(*arguments, ranks=ranks, stop_after=4))
    assert_identical(resumed.weights, run.weights)


@pytest.mark.parametrize("recipe", [Tagging, IfAny, BySample, Rescaled])
@pytest.mark.parametrize(("ranks", "micro"), [(2, "null"), (1, 4)])
def test_each_use_of_cross_entropy_matches_plain_pytorch(train, recipe, ranks, micro):
    arguments = [*using(recipe), *SETTING.overrides(), f"train.micro_batch_size={micro}"]
    assert_matches_plain(train(*arguments, ranks=ranks), recipe)


class Unignoring(IgnoringLate):
    first_ignored = 99

    def loss(self, model, batch):
        Unignoring.calls = getattr(Unignoring, "calls", 0) * (self.step > 1) + model.training
        return super().loss(model, batch) | {"calls": Unignoring.calls}


def test_class_loss_without_ignored_targets_takes_no_extra_pass(train):
    run = train(*using(Unignoring), *SETTING.overrides(), "train.micro_batch_size=9", ranks=2)
    assert run.column("calls") == [1, 2, 3, 4, 5, 6]


class Masked(Tagging):
    def mean(self, scores, labels):
        return (scores.square().sum(2) * (labels >= 0)).sum() / (labels >= 0).sum().clamp(min=1)


class NoisyMasked(Masked):
    def mean(self, scores, labels):
        return super().mean(scores + torch.randn_like(scores), labels)


class Summed(Tagging):
    def mean(self, scores, labels):
        return scores.square().sum()


class Contrastive(Tagging):
    def mean(self, scores, labels):
        pairs = scores[:, 0] @ scores[:, 1].T
        return functional.cross_entropy(pairs, torch.arange(len(pairs), device=pairs.device))


class Mixing(Tagging):
    def mean(self, scores, labels):
        return (scores - scores[torch.randperm(len(scores))]).square().mean()


@pytest.mark.parametrize("recipe", [Masked, NoisyMasked, Summed, Contrastive])
def test_any_other_dependence_on_the_split_stops_the_run(train, recipe):
    arguments = [*using(recipe), *SETTING.overrides(), "train.batch_size=16"]
    with pytest.raises(Failure, match=r"(?s)depends on how the batch is split.*allow_split_dep"):
        train(*arguments, "train.micro_batch_size=8")
    assert train.last.rows == []
    assert train(*arguments).record["step"] == 6
    assert train(*arguments, "train.micro_batch_size=8", "train.allow_split_dependence=true").rows


def test_random_draws_over_a_micro_batch_pass_the_split_check(train):
    assert train(*using(Mixing), *SETTING.overrides(), ranks=2).record["step"] == 6


class Activated(nn.BatchNorm2d):
    def forward(self, x):
        return super().forward(x).tanh()


class Convolving(recipes.Line):
    """A subclass, a cumulative average, torch's own synchronised layer, and no running values."""

    second = nn.BatchNorm1d

    def model(self):
        block = nn.Sequential(nn.Conv2d(1, 3, 1, bias=False), Activated(3, momentum=None))
        rest = [
            nn.Linear(12, 4, bias=False),
            self.second(4),
            nn.Tanh(),
            nn.Linear(4, 2, bias=False),
        ]
        last = nn.BatchNorm1d(2, track_running_stats=False)
        return recipes.randomise(
            nn.Sequential(nn.Unflatten(1, (1, 2, 2)), block, nn.Flatten(), *rest, last)
        )

    def train_data(self):
        return recipes.points(29)  # the fourth batch has two samples, and leaves a rank idle


class Converted(Convolving):
    second = nn.SyncBatchNorm  # which DDP refuses on a CPU


@pytest.mark.matrix(but=["ddp*cpu-False", "deepspeed3*cpu-True"])
@pytest.mark.parametrize("recomputes", [False, True])
@over(ranks=[3], keep=engines("32"))
def test_batch_norm_has_the_statistics_of_the_whole_batch(train, cell, ranks, recomputes):
    setting = Setting(batch_size=9, steps=6, clip_norm=0.1)
    arguments = [
        *setting.overrides(),
        *cell.overrides(),
        f"train.activation_checkpointing={recomputes}",
    ]
    run = train(*using(Convolving if cell.engine == "ddp" else Converted), *arguments, ranks=ranks)
    expected = plain_run(Convolving, setting)
    assert update_error(run.weights, expected.weights, expected.initial) < 1e-4
    torch.testing.assert_close(run.weights, expected.weights, rtol=1e-4, atol=1e-5)
    with torch.no_grad():
        held_out = Convolving().loss(expected.model.eval(), Convolving().eval_data()[:])["loss"]
    assert run.record["metrics"]["eval_loss"] == pytest.approx(float(held_out), rel=1e-4)


@pytest.mark.matrix(but=["fsdp*cuda", "gemini*cpu"])
@over(ranks=[2], keep=engines("16"))
def test_batch_norm_is_synchronised_in_half_precision(train, cell, ranks):
    setting = Setting(batch_size=14)
    run = train("recipe=normed", *setting.overrides(), *cell.overrides(), ranks=ranks)
    expected = plain_run(recipes.Normed, setting)
    assert update_error(run.weights, expected.weights, expected.initial) < cell.tolerance


@pytest.mark.gpu_too
def test_without_synchronising_each_rank_has_its_own_statistics(train):
    setting = Setting(batch_size=14, micro_batch_size=7)
    own = [*setting.overrides(), "train.micro_batch_size=null", "train.sync_batch_norm=false"]
    run, expected = train("recipe=normed", *own, ranks=2), plain_run(recipes.Normed, setting)
    assert update_error(run.weights, expected.weights, expected.initial) < 1e-5


class NormalisingSome(recipes.Normed):
    def loss(self, model, batch):
        hidden = (
            model[0](batch[0]) if 0 in batch[2] or not model.training else model[0][0](batch[0])
        )
        return {"loss": functional.mse_loss(model[1](hidden), batch[1])}


def test_ranks_that_call_different_batch_norms_raise(train):
    with pytest.raises(Failure, match=r"(?s)different BatchNorm layers.*sync_batch_norm=false"):
        train(*using(NormalisingSome), *SETTING.overrides(), ranks=2)
