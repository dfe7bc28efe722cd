"""Random combinations of research patterns either match plain PyTorch or raise a clear error."""

import random

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import TensorDataset

from launcher import Recipe, Refusal
from launcher.base.errors import Failure
from tests.hazards import using
from tests.recipes import randomise
from tests.support.cells import accepts, cells
from tests.support.plain import Setting, plain_run
from tests.support.results import update_error

PATTERNS = (
    *("frozen", "frozen_for_a_while", "frozen_for_a_moment", "hook", "clamp", "tied", "unused"),
    *("sometimes_unused", "no_grad_pass", "inference_pass", "two_calls", "penalty"),
    *("ignored", "class_weights", "mask", "counted_mask", "layer_norm", "batch_norm"),
)
# What an error must say, and the patterns that can lead to it.
CAUSES = {
    "depends on how the batch is split": {"mask", "counted_mask"},
    "writes to": {"clamp"},
    "outside the call of": {"penalty"},
    "no gradient reaches": {
        "unused",
        "sometimes_unused",
        "frozen_for_a_while",
        "frozen_for_a_moment",
    },
}


class Net(nn.Module):
    def __init__(self, patterns):
        super().__init__()
        norm = nn.BatchNorm1d if "batch_norm" in patterns else nn.LayerNorm
        has_norm = patterns & {"batch_norm", "layer_norm"}
        self.first = nn.Linear(4, 6)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(6, 6, bias=False), norm(6) if has_norm else nn.Identity())
            for _ in range(2)
        )
        if "tied" in patterns:
            self.again = nn.Linear(4, 6)
            self.again.weight = self.first.weight
        if patterns & {"unused", "sometimes_unused"}:
            self.spare = nn.Linear(6, 6)
        self.last = nn.Linear(6, 3)
        self.gain = nn.Parameter(torch.ones(3))

    def forward(self, x, takes_spare=False):
        h = self.first(x) + (self.again(x.flip(1)) if hasattr(self, "again") else 0)
        for block in self.blocks:
            h = h + block(h).tanh()
        return self.last(self.spare(h) if takes_spare else h) * (1 + self.gain)


class ResolvedJob(Recipe):
    def __init__(self, patterns: str):
        self.patterns = frozenset(patterns.split("+"))
        if "counted_mask" in self.patterns:
            self.weight = lambda batch: int(batch[2].sum())

    def model(self):
        model = randomise(Net(self.patterns))
        model.first.bias.requires_grad_("frozen" not in self.patterns)
        if "hook" in self.patterns:
            model.last.weight.register_hook(lambda gradient: 0.5 * gradient)
        return model

    def train_data(self):
        x = torch.randn(26, 4, generator=torch.Generator().manual_seed(0))
        mask = torch.arange(3) <= torch.arange(26)[:, None] * 5 % 3
        return TensorDataset(x, x[:, :3].argmax(1), mask)

    def loss(self, model, batch):
        (x, labels, mask), has = batch, self.patterns.__contains__
        if has("frozen_for_a_while"):
            model.last.bias.requires_grad_(self.step not in (2, 3))
        if has("clamp"):
            with torch.no_grad():
                model.gain.clamp_(-0.2, 0.2)
        if has("inference_pass"):
            with torch.inference_mode():
                model(x)
        scores = model(x, has("sometimes_unused") and self.step % 2 == 1).float()
        if has("two_calls"):
            scores = scores + model(-x)
        if has("frozen_for_a_moment"):
            model.blocks.requires_grad_(False)
        if has("no_grad_pass") or has("frozen_for_a_moment"):
            with torch.no_grad():
                reference = model(2 * x).float()
            scores = scores - 0.3 * reference
        if has("frozen_for_a_moment"):
            model.blocks.requires_grad_(True)

        weights = scores.new_tensor([1.0, 5.0, 0.5]) if has("class_weights") else None
        labels = labels.masked_fill(x[:, 3] > 0.3, -100) if has("ignored") else labels
        loss = functional.cross_entropy(scores, labels, weights)
        if has("mask") or has("counted_mask"):
            loss = loss + (scores.square() * mask).sum() / mask.sum()
        if has("penalty"):
            loss = loss + 0.1 * model.last.weight.float().square().sum()
        return {"loss": loss}


def random_case(seed):
    draw = random.Random(seed)
    patterns = sorted(draw.sample(PATTERNS, draw.randint(2, 5)))
    ranks, micro = draw.choice([1, 2, 2, 3]), draw.choice([None, None, 2, 3])
    exact = [
        c
        for c in cells()
        if c.precision == "32" or (c.strategy, c.precision) == ("colossalai_gemini", "16")
    ]
    cell = draw.choice(
        [c for c in exact if not (c.offload or c.is_on_gaudi) and accepts(c, min(ranks, 2))]
    )
    # With micro-batches, BatchNorm uses each one's statistics, unlike the reference.
    return patterns, cell, ranks, None if "batch_norm" in patterns else micro, draw.random() < 0.25


@pytest.mark.matrix(but=["1"])
@pytest.mark.draws(6)
def test_random_recipe_matches_plain_pytorch_or_raises(train, seed):
    patterns, cell, ranks, micro, recomputes = random_case(seed)
    print(patterns, cell, ranks, micro, recomputes)
    setting, joined = Setting(steps=6, batch_size=11), "+".join(patterns)
    arguments = [
        *using(ResolvedJob),
        f"+recipe.patterns='{joined}'",
        *setting.overrides(),
        *cell.overrides(),
    ]
    arguments += [
        f"train.micro_batch_size={micro or 'null'}",
        f"train.activation_checkpointing={recomputes}",
    ]
    try:
        run = train(*arguments, ranks=ranks)
    except (Failure, Refusal) as error:
        assert any(words in str(error) and by & set(patterns) for words, by in CAUSES.items()), (
            error
        )
        assert "depends on how" in str(error) or cell.strategy not in ("single", "ddp"), error
        return
    expected = plain_run(ResolvedJob, setting, patterns=joined)
    assert update_error(run.weights, expected.weights, expected.initial) < cell.tolerance
