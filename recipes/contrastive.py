"""Supervised contrastive learning on scikit-learn's digits, judged by nearest neighbours."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import TensorDataset

from launcher import Recipe, gather
from launcher.plugins import require
from launcher.values import Count, Positive

from .digits import Pair, load_digits

_HELD_OUT = 360


class Contrastive(Recipe):
    """Draws the images of one digit together on a sphere, and pushes the others away."""

    def __init__(
        self, embedding: Count = 3, width: Count = 128, temperature: Positive = 0.1
    ) -> None:
        self.embedding = embedding
        self.width = width
        self.temperature = temperature

    def check(self) -> None:
        require("recipe=contrastive", "scikit-learn")

    def model(self) -> nn.Module:
        return nn.Sequential(
            *(nn.Flatten(), nn.Linear(64, self.width), nn.GELU()),
            *(nn.Linear(self.width, self.width), nn.GELU(), nn.Linear(self.width, self.embedding)),
        )

    def train_data(self) -> TensorDataset:
        return TensorDataset(*(tensor[_HELD_OUT:] for tensor in load_digits()))

    def eval_data(self) -> TensorDataset:
        return TensorDataset(*(tensor[:_HELD_OUT] for tensor in load_digits()))

    def loss(self, model: Any, batch: Pair) -> Tensor:
        points, labels = gather(*self.predict(model, batch))
        itself = torch.eye(len(labels), dtype=torch.bool, device=labels.device)
        closeness = (points @ points.T).float() / self.temperature
        log_odds = closeness.masked_fill(itself, -1e4).log_softmax(dim=1)
        is_pair = (labels[:, None] == labels) & ~itself
        loss: Tensor = -(log_odds * is_pair).sum() / is_pair.sum().clamp(min=1)
        return loss

    def predict(self, model: Any, batch: Pair) -> Pair:
        images, labels = batch
        return functional.normalize(model(2 * images - 1).float()), labels

    def score(self, predictions: Pair) -> dict[str, float]:
        """How often a held-out image's nearest neighbour among the others is the same digit."""
        points, labels = predictions
        nearest = (points @ points.T).fill_diagonal_(-math.inf).argmax(dim=1)
        return {"accuracy": (labels[nearest] == labels).float().mean().item()}
