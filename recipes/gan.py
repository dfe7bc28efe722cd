"""A Wasserstein GAN with a gradient penalty, which draws any of scikit-learn's digits."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import Dataset, TensorDataset

from launcher import Recipe, context, phase
from launcher.plugins import require
from launcher.values import Count, NonNegative

from .digits import load_digits

_NOISE, _CLASSES, _PIXELS = 16, 10, 64
_EACH = 16  # drawings of each digit in an evaluation

Batch = tuple[Tensor, Tensor, Tensor, Tensor]


class Examples(Dataset[Batch]):
    """Digits with their noise, which is drawn per sample so as not to depend on the micro-batch."""

    def __init__(self) -> None:
        self.images, self.labels = load_digits()

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> Batch:
        return self.images[index].flatten(), self.labels[index], torch.randn(_NOISE), torch.rand(1)


class Conditional(nn.Module):
    """A small network that is also told the digit."""

    def __init__(self, inputs: int, width: int, outputs: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            *(nn.Linear(inputs + _CLASSES, width), nn.LeakyReLU(0.2)),
            *(nn.Linear(width, width), nn.LeakyReLU(0.2), nn.Linear(width, outputs)),
        )

    def forward(self, x: Tensor, labels: Tensor) -> Any:
        return self.layers(torch.cat([x, functional.one_hot(labels, _CLASSES).to(x.dtype)], dim=1))


class Gan(Recipe):
    """The critic is updated on every step, and the generator, `maker`, on every third."""

    def __init__(self, width: Count = 128, penalty: NonNegative = 10.0) -> None:
        self.width = width
        self.penalty = penalty

    def check(self) -> None:
        require("recipe=gan", "scikit-learn")

    def model(self) -> nn.Module:
        maker, critic = (
            Conditional(_NOISE, self.width, _PIXELS),
            Conditional(_PIXELS, self.width, 1),
        )
        return nn.ModuleDict({"maker": maker, "critic": critic})

    def train_data(self) -> Examples:
        return Examples()

    @phase("critic")
    def judge(self, model: Any, batch: Batch) -> dict[str, Tensor]:
        real, labels, noise, blend = batch
        with torch.no_grad():
            fake = model.maker(noise, labels).sigmoid().float()
        between = torch.lerp(real.float(), fake, blend.float()).requires_grad_()
        scores = model.critic(torch.cat([real, fake, between]), labels.repeat(3)).float().chunk(3)
        (slope,) = torch.autograd.grad(scores[2].sum(), between, create_graph=True)
        gap = scores[0].mean() - scores[1].mean()
        return {"loss": self.penalty * (slope.norm(dim=1) - 1).square().mean() - gap, "gap": gap}

    @phase("maker", every=3)
    def fool(self, model: Any, batch: Batch) -> Any:
        _, labels, noise, _ = batch
        return -model.critic(model.maker(noise, labels).sigmoid(), labels).float().mean()

    def eval_data(self) -> TensorDataset:
        labels = torch.arange(_CLASSES).repeat_interleave(_EACH)
        return TensorDataset(torch.randn(len(labels), _NOISE), labels)

    def predict(self, model: Any, batch: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        noise, labels = batch
        return model.maker(noise, labels).sigmoid(), labels

    def score(self, predictions: tuple[Tensor, Tensor]) -> dict[str, float]:
        """How often the real digit nearest to a drawing is the one that was asked for."""
        drawings, asked = predictions
        rows = functional.pad(drawings.view(-1, 8, 8), (1, 1, 1, 1)).split(_EACH)
        context.log_image("samples", 1 - torch.cat([torch.cat(list(row), dim=1) for row in rows]))
        images, labels = load_digits()
        distances, nearest = torch.cdist(drawings, images.flatten(1)).min(dim=1)
        recognised = (labels[nearest] == asked).float().mean()
        return {"recognised": recognised.item(), "distance": distances.mean().item()}
