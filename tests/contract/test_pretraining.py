"""What pre-training adds, under each engine and against plain PyTorch: mixtures of token shards,
`Mean`, `train.log_norms`, and the kinds of activation checkpointing."""

from collections import defaultdict
from functools import cache

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from launcher import Mean, Mixture, Recipe, TokenShards
from launcher.base.errors import Failure
from tests.recipes import Tangle, randomise
from tests.support.cells import engines, over
from tests.support.plain import Setting
from tests.support.results import assert_identical, update_error

pytestmark = pytest.mark.slow


def using(kind):
    return ["recipe=line", f"recipe._target_={kind.__module__}.{kind.__name__}"]


class Layer(nn.Module):
    """It has attention, dropout, and a product that is then changed in place."""

    def __init__(self, dropout):
        super().__init__()
        self.qkv, self.dropout = nn.Linear(8, 24), dropout
        self.mlp = nn.Sequential(nn.Linear(8, 16), nn.ReLU(inplace=True), nn.Linear(16, 8))

    def forward(self, x):
        q, k, v = self.qkv(x)[:, None].chunk(3, -1)
        p = self.dropout * self.training
        x = x + functional.scaled_dot_product_attention(q, k, v, None, p, is_causal=True)[:, 0]
        return x + functional.dropout(self.mlp(x).tanh(), p)


class Corpora(Recipe):
    """Two sources of token shards, with a loss for each."""

    def __init__(self, folder, dropout=0.0):
        self.folder, self.dropout = folder, dropout

    def model(self):
        layers = (Layer(self.dropout) for _ in range(3))
        return randomise(nn.Sequential(nn.Embedding(16, 8), *layers, nn.Linear(8, 16)))

    def blocks(self, model):
        return list(model[1:-1])

    def train_data(self):
        sources = {name: TokenShards(f"{self.folder}/{name}-*.npy", 6) for name in "ab"}
        return Mixture(sources, {"a": 6, "b": 1}, with_source=True)

    def eval_data(self):
        sources = self.train_data().sources.values()
        return [(each[n], number) for number, each in enumerate(sources) for n in range(3 + number)]

    def loss(self, model, batch):
        tokens, sources = batch
        logits = model(tokens[:, :-1]).float().transpose(1, 2)
        losses = functional.cross_entropy(logits, tokens[:, 1:], reduction="none").mean(1)
        masks = {f"loss/{name}": sources == number for number, name in enumerate("ab")}
        own = {name: Mean((losses * on).sum() / on.sum(), on.sum()) for name, on in masks.items()}
        return {"loss": losses.mean(), **own}


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shards")
    for seed, name in enumerate(("a-0", "a-1", "b-0")):
        np.save(folder / name, np.random.default_rng(seed).integers(0, 16, 40, np.uint16))
    return folder


SETTINGS = ["optimizer=sgd", "optimizer.lr=0.1", "optimizer.momentum=0", "scheduler=constant"]
SETTINGS += ["scheduler.warmup_steps=0", "train.clip_norm=null", "train.shuffle=false"]
SETTINGS += ["train.steps=4", "train.batch_size=7", "train.log_norms=true"]


@cache
def by_hand(folder):
    """Each step's metrics, those of the evaluation, and the weights before and after."""
    recipe = Corpora(folder)
    model, (a, b) = recipe.model(), recipe.train_data().sources.values()
    initial, rows = {name: t.clone() for name, t in model.state_dict().items()}, []

    def losses(tokens):
        return functional.cross_entropy(model(tokens[:, :-1]).transpose(1, 2), tokens[:, 1:])

    for step in range(4):
        of_a, of_b = torch.stack([a[(6 * step + n) % len(a)] for n in range(6)]), b[step][None]
        row = {"loss/a": losses(of_a).item(), "loss/b": losses(of_b).item()}
        model.zero_grad()
        losses(torch.cat([of_a, of_b])).backward()
        torch.optim.SGD(model.parameters(), 0.1).step()
        for name, block in model.named_children():
            tensors = list(block.parameters())
            row[f"grad_norm/{name}"] = torch.cat([p.grad.flatten() for p in tensors]).norm().item()
            row[f"weight_norm/{name}"] = torch.cat([p.flatten() for p in tensors]).norm().item()
        rows.append(row)
    held_out = {"a": [a[n] for n in range(3)], "b": [b[n] for n in range(4)]}
    scores = {
        f"eval_loss/{name}": losses(torch.stack(own)).item() for name, own in held_out.items()
    }
    return rows, scores, initial, model.state_dict()


@over(ranks=[1, 2, 3], keep=lambda cell: not cell.precision.endswith("-true"))
def test_mixture_means_and_norms_match_plain_pytorch(train, shards, cell, ranks):
    how = [
        *cell.overrides(),
        "train.micro_batch_size=2",
        "train.activation_checkpointing=selective",
    ]
    run = train(*using(Corpora), f"recipe.folder='{shards}'", *SETTINGS, *how, ranks=ranks)
    rows, scores, initial, final = by_hand(shards)
    assert update_error(run.weights, final, initial) < 3 * cell.tolerance
    for name in rows[0]:
        expected = [row[name] for row in rows]
        assert run.column(name) == pytest.approx(expected, rel=3 * cell.tolerance), name
    assert {name: run.rows[-1][name] for name in scores} == pytest.approx(scores, cell.tolerance)


@pytest.mark.matrix(but=["fsdp*cpu"])
@over(ranks=[2], keep=engines("32", "bf16"))
def test_every_kind_of_activation_checkpointing_draws_the_same_dropout(train, shards, cell, ranks):
    job = [*using(Corpora), f"recipe.folder='{shards}'", "recipe.dropout=0.3", *SETTINGS]
    plain, *others = (
        train(*job, *cell.overrides(), f"train.activation_checkpointing={kind}", ranks=ranks)
        for kind in ("false", "2", "selective")
    )
    for run in others:
        assert_identical(run.weights, plain.weights)


@pytest.mark.matrix(but=["colossalai2*cpu-adamw", "fsdp*cuda-muon"])
@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
@over(ranks=[2], keep=engines("32", "16"))
def test_norms_of_tied_frozen_and_tiny_weights_add_up(train, optimizer, cell, ranks):
    job = ["recipe=tangle", "train.log_norms=true", "train.steps=3", "train.batch_size=7"]
    job += [f"optimizer={optimizer}", *cell.overrides(), f"recipe._target_={__name__}.Ungrouped"]
    run = train(*job, ranks=ranks)
    row = run.rows[-2]
    gradients = {k.removeprefix("grad_norm/"): v for k, v in row.items() if "grad_norm/" in k}
    assert gradients.keys() == {"gain", "embedding", "blocks.0", "blocks.1", "height"}
    assert np.linalg.norm(list(gradients.values())) == pytest.approx(row["grad_norm"], rel=1e-4)
    squares = defaultdict(float)
    for name, weight in run.weights.items():
        block = name[: len("blocks.0")] if name.startswith("blocks") else name.partition(".")[0]
        squares[block] += weight.double().square().sum().item()
    for block in (*gradients, "frozen"):
        assert row[f"weight_norm/{block}"] == pytest.approx(squares[block] ** 0.5, rel=1e-5)


class Ungrouped(Tangle):
    parameter_groups = Recipe.parameter_groups


class Classes(Recipe):
    """The launcher rescales its classification losses, whose counts of targets are uneven."""

    def model(self):
        return randomise(nn.Linear(3, 4))

    def train_data(self):
        x = torch.randn(14, 3, generator=torch.Generator().manual_seed(0))
        return [(row, -100 if n in (1, 8, 9) else n % 4) for n, row in enumerate(x)]

    eval_data = train_data

    def loss(self, model, batch):
        logits, targets = model(batch[0]), batch[1]
        odd = targets.where(targets % 2 == 1, -100)
        doubled = Mean(functional.cross_entropy(logits, odd) * 2, (odd >= 0).sum())
        return {"loss": functional.cross_entropy(logits, targets), "odd": doubled}


@pytest.mark.parametrize(("ranks", "micro"), [(2, "null"), (1, 2)])
def test_mean_of_a_classification_loss_is_not_rescaled_twice(train, ranks, micro):
    job = [*using(Classes), *Setting(steps=4).overrides()]
    whole, split = train(*job), train(*job, f"train.micro_batch_size={micro}", ranks=ranks)
    for name in ("loss", "odd", "eval_odd"):
        assert split.column(name) == pytest.approx(whole.column(name), rel=1e-5), name


class Trained(Classes):
    def loss(self, model, batch):
        return {"loss": Mean(model(batch[0]).mean(), 3)}


@pytest.mark.cpu_only
def test_mean_cannot_be_the_loss(train):
    with pytest.raises(Failure, match="a Mean is not trained on"):
        train(*using(Trained))
