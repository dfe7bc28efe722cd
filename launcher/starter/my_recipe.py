"""Learn which of three spirals a point lies on. Put your own model, data and loss here."""

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import TensorDataset

from launcher import Recipe

ARMS = 3


def spirals(points: int, seed: int) -> TensorDataset:
    generator = torch.Generator().manual_seed(seed)
    arm = torch.randint(ARMS, (points,), generator=generator)
    radius = 0.2 + torch.rand(points, generator=generator)
    angle = 2 * torch.pi * arm / ARMS + 4 * radius + 0.2 * torch.randn(points, generator=generator)
    return TensorDataset(radius[:, None] * torch.stack([angle.cos(), angle.sin()], 1), arm)


class Mine(Recipe):
    """A small network, `width` units wide, on `points` points."""

    def __init__(self, width: int = 64, points: int = 4096) -> None:
        self.width = width
        self.points = points

    def model(self) -> nn.Module:
        return nn.Sequential(
            nn.Linear(2, self.width),
            nn.GELU(),
            nn.Linear(self.width, self.width),
            nn.GELU(),
            nn.Linear(self.width, ARMS),
        )

    def train_data(self) -> TensorDataset:
        return spirals(self.points, seed=1)

    def eval_data(self) -> TensorDataset:
        return spirals(512, seed=2)

    def loss(self, model: nn.Module, batch: list[Tensor]) -> dict[str, Tensor]:
        points, arm = batch
        logits = model(points)
        accuracy = (logits.argmax(1) == arm).float().mean()
        return {"loss": functional.cross_entropy(logits, arm), "accuracy": accuracy}
