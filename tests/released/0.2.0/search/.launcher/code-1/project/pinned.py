"""A project whose results depend on how release 0.2 split a batch."""

import os
import signal

import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import TensorDataset

from launcher import Recipe, context


def stop_if_asked():
    if os.environ.get("STOP_AT") == f"{context.folder.name}:{context.step}":
        os.kill(os.getpid(), signal.SIGTERM)


def points(count, seed):
    x = torch.randn(count, 4, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(x, torch.where(x[:, 1] > 0.7, -100, (x[:, 0] > 0).long()))


def network():
    return nn.Sequential(nn.Linear(4, 6, bias=False), nn.BatchNorm1d(6), nn.Tanh(), nn.Linear(6, 2))


class Normed(Recipe):
    def model(self):
        return network()

    def train_data(self):
        return points(48, seed=0)

    def eval_data(self):
        return points(16, seed=1)

    def loss(self, model, batch):
        stop_if_asked()
        scores = model(batch[0])
        large = (batch[0][:, 2] > -1).float()
        penalty = (scores[:, 0].square() * large).sum() / large.sum()
        return functional.cross_entropy(scores, batch[1]) + 0.1 * penalty
