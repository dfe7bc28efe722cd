"""Recipes made to find the ways in which engines go wrong."""

import math
import os
import random
import signal
import time
from collections import namedtuple
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import Dataset, IterableDataset, TensorDataset

from launcher import Recipe, after_step

Targets = namedtuple("Targets", ["tokens", "height"])
HEIGHT = 1000.25  # neither half type has it


def randomise(model, seed=0):
    """The same weights in the tests' own loop as in a run, whatever either has seeded."""
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        values = 0.3 * torch.randn(parameter.shape, generator=generator)
        parameter.data.copy_(values + ("norm.weight" in name))
    return model


class WatchfulNorm(nn.LayerNorm):
    def forward(self, x):
        assert x.dtype == self.weight.dtype == torch.float32
        return super().forward(x)


class Block(nn.Module):
    def __init__(self, width, dropout=0.0):
        super().__init__()
        self.norm = WatchfulNorm(width)
        self.linear = nn.Linear(width, width)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x):
        return x + self.dropout(torch.tanh(self.linear(self.norm(x))))


class TangledModel(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.config = {"classes": 11}
        self.embedding = nn.Embedding(11, 7)
        self.frozen = nn.Linear(3, 7).requires_grad_(False)
        self.blocks = nn.ModuleList([Block(7, dropout), Block(7, dropout)])
        self.head = nn.Linear(7, 11, bias=False)
        self.head.weight = self.embedding.weight
        self.height = nn.Linear(7, 1)  # its bias is smaller than the number of ranks
        self.gain = nn.Parameter(torch.zeros(()))
        self.register_buffer("constant", torch.tensor(257.0))  # 256 in bf16

    def encode(self, inputs):
        x = self.embedding(inputs["tokens"]) + self.frozen(inputs["extra"][0]).unsqueeze(1)
        for block in self.blocks:
            x = block(x)
        return x

    def forward(self, inputs):
        self.seen = inputs["extra"][0].dtype, inputs["tokens"].dtype
        return self.head(self.encode(inputs)) * (1 + self.gain)


class Tangle(Recipe):
    """Tied, frozen and tiny weights, groups, nested batches, unequal token counts, two calls.

    On step `poison`, the gradient of sample `poisoned` is not finite; with None, that of all.
    """

    def __init__(self, poison=None, poisoned=11, dropout=0.0, inputs_as="float32"):
        self.poisoned = poisoned
        self.poison = poison
        self.dropout = dropout
        self.inputs_as = getattr(torch, inputs_as)

    def model(self):
        return randomise(TangledModel(self.dropout))

    def parameter_groups(self, model):
        return [
            {"params": [p for p in model.parameters() if p.ndim > 1]},
            {
                "params": [p for p in model.parameters() if p.ndim <= 1],
                "lr": 0.05,
                "weight_decay": 0,
            },
        ]

    def samples(self, count, seed):
        generator = torch.Generator().manual_seed(seed)
        samples = []
        for index in range(count):
            tokens = torch.randint(11, (5,), generator=generator)
            targets = (tokens + 1) % 11
            targets[(index * 3) % 5 + 1 :] = -100
            if index in (2, 3, 12):  # so that a whole micro-batch has weight 0
                targets[:] = -100
            inputs = {"tokens": tokens, "extra": [torch.randn(3, generator=generator)]}
            samples.append((inputs, Targets(targets, torch.tensor(HEIGHT)), index))
        return samples

    def train_data(self):
        return self.samples(23, seed=1)

    def eval_data(self):
        return self.samples(8, seed=2)

    def weight(self, batch):
        assert batch[1].tokens.is_cpu
        return int((batch[1].tokens != -100).sum())

    def loss(self, model, batch):
        inputs, targets, indices = batch
        assert isinstance(model, TangledModel) and model.config["classes"] == 11
        assert inputs["extra"][0].dtype == torch.float32 and (targets.height == HEIGHT).all()
        assert model.constant.dtype == torch.float32 and model.constant == 257
        counted = targets.tokens != -100
        logits = model(inputs)
        assert model.seen == (self.inputs_as, torch.int64)
        loss = functional.cross_entropy(logits[counted], targets.tokens[counted])
        height = model.height(model.encode(inputs))[counted].squeeze(-1).float() + model.constant
        wanted = targets.height.unsqueeze(1).expand_as(counted)[counted] - 743
        loss = loss + 0.1 * functional.mse_loss(height, wanted)
        if model.training and self.step == self.poison and self.poisoned in [None, *indices]:
            loss = loss * math.inf
        return {"loss": loss, "places": counted.nonzero()[:, 1].float().mean()}

    def predict(self, model, batch):
        return {"index": batch[2], "logits": model(batch[0])[:, 0]}

    def score(self, predictions):
        assert predictions["index"].tolist() == list(range(8))
        return {"spread": predictions["logits"].std()}


class Remembering(Tangle):
    """It fails unless its counter is restored on a resume."""

    def __init__(self, **arguments):
        super().__init__(**arguments)
        self.noted = torch.zeros(2)

    @after_step("gain")
    def note(self, model):
        self.noted += 1
        assert self.noted[0] == self.step - (self.step > self.poison)
        if self.step == 4:
            os.kill(os.getpid(), signal.SIGUSR2)


def points(count, seed=0):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(count, 4, generator=generator)
    return TensorDataset(x, x[:, :2].sin() + x[:, 2:], torch.arange(count))


class Line(Recipe):
    """As small as a recipe can be."""

    def __init__(self, width=8, size=28, poison=None):
        self.width = width
        self.size = size
        self.poison = poison

    def model(self):
        layers = [nn.Linear(4, self.width), nn.Tanh(), nn.Linear(self.width, 2)]
        return randomise(nn.Sequential(*layers))

    def train_data(self):
        return points(self.size)

    def eval_data(self):
        return points(5, seed=1)

    def loss(self, model, batch):
        loss = functional.mse_loss(model(batch[0]), batch[1])
        poisoned = model.training and self.step == self.poison and batch[2].max() % 12 == 11
        return {"loss": loss * math.nan if poisoned else loss}


class Normed(Line):
    def model(self):
        block = nn.Sequential(nn.Linear(4, 8, bias=False), nn.BatchNorm1d(8), nn.Tanh())
        block[1].weight.data.fill_(1)
        return randomise(nn.Sequential(block, nn.Linear(8, 2)))


class Dropped(Line):
    def model(self):
        return nn.Sequential(*super().model()[:2], nn.Dropout(0.3), nn.Linear(self.width, 2))


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk = nn.Linear(4, 2)
        self.rare = nn.Linear(4, 2)

    def forward(self, x, special):
        y = self.trunk(x)
        return y + self.rare(x) * special.unsqueeze(1) if special.any() else y


class Unused(Line):
    """`rare` gets a gradient from sample `special` only."""

    def __init__(self, special=-1):
        super().__init__()
        self.special = special

    def model(self):
        return randomise(Branches())

    def loss(self, model, batch):
        return {"loss": functional.mse_loss(model(batch[0], batch[2] == self.special), batch[1])}


class InPlace(Line):
    """A block's output is a view, which the next layer changes in place."""

    def model(self):
        return randomise(nn.Sequential(nn.Linear(4, 8), nn.ReLU(inplace=True), nn.Linear(8, 2)))

    def loss(self, model, batch):
        return {"loss": functional.mse_loss(model(batch[0][None])[0], batch[1])}


class Stack(Line):
    def __init__(self, meta=False, width=16):
        super().__init__(width)
        self.meta = meta

    def model(self):
        with torch.device("meta" if self.meta else "cpu"):
            blocks = [Block(self.width) for _ in range(4)]
            model = nn.Sequential(nn.Linear(4, self.width), *blocks, nn.Linear(self.width, 2))
            model.register_buffer("offset", torch.full([2], 257.0), persistent=False)
        return model if self.meta else randomise(model)

    def init_weights(self, module):
        super().init_weights(module)
        if hasattr(module, "offset"):
            module.offset.fill_(257.0)

    def loss(self, model, batch):
        assert (model.offset == 257).all()
        return super().loss(model, batch)


@dataclass
class Noisy(Dataset):
    """Draws from all three global generators."""

    samples: list

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        inputs, targets, number = self.samples[index]
        noise = torch.randn(3) + random.random() + float(np.random.rand())
        return {**inputs, "extra": [inputs["extra"][0] + 0.1 * noise]}, targets, number


class Stochastic(Tangle):
    def __init__(self, **arguments):
        super().__init__(dropout=0.2, **arguments)

    def train_data(self):
        return Noisy(super().train_data())


@dataclass
class Stream(IterableDataset):
    size: int
    extra: int = 0  # samples, after the same beginning

    def __iter__(self):
        yield from points(self.size)
        yield from points(self.extra) if self.extra else ()


class Streamed(Line):
    def __init__(self, uneven=False):
        super().__init__(size=23)
        self.uneven = uneven

    def train_data(self):
        return Stream(self.size, self.uneven * int(os.environ["RANK"]))

    def eval_data(self):
        return Stream(5)


class Eventful(Stochastic):
    """Something happens on one rank at one step. While the file `hold` exists, that step waits."""

    def __init__(self, event=None, at=3, rank=0, pause=0.0, hold=None):
        super().__init__()
        self.event, self.at, self.rank, self.pause, self.hold = event, at, rank, pause, hold

    def prepare(self):
        if self.event == "slow_prepare":
            time.sleep(self.at)

    def loss(self, model, batch):
        time.sleep(self.pause)
        if model.training and self.step == self.at and int(os.environ["RANK"]) == self.rank:
            if self.event == "raise":
                raise ZeroDivisionError("the recipe's own mistake")
            if self.event == "freeze":
                time.sleep(1000)
            if self.event == "spin":
                sum(range(10**13))  # holds the interpreter's lock
            if self.event and self.event.startswith("SIG"):
                os.kill(os.getpid(), getattr(signal, self.event))
        if self.hold and self.step >= self.at and Path(self.hold).exists():
            time.sleep(0.5)
        return super().loss(model, batch)


class Counted(Stack):
    """Reports how often a layer inside a block has run so far."""

    passes = 0

    def model(self):
        model = super().model()
        model[1].norm.register_forward_hook(self.count)
        return model

    def count(self, *_):
        self.passes += 1

    def loss(self, model, batch):
        return {"passes": self.passes, **super().loss(model, batch)}


class Telling(nn.Linear):
    def forward(self, x):
        return super().forward(x), x.new_tensor(float(torch.compiler.is_compiling()))


class Traced(Line):
    """Reports whether its last block ran as compiled code."""

    def model(self):
        return randomise(nn.Sequential(*super().model()[:2], Telling(self.width, 2)))

    def loss(self, model, batch):
        output, compiled = model(batch[0])
        return {"loss": nn.functional.mse_loss(output, batch[1]), "compiled": compiled}
