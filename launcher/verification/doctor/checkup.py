"""The tiny recipe that `doctor` trains under each strategy, and its plain PyTorch baseline."""

import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from launcher.recipe import Recipe
from launcher.verification.judgement import Baseline, TrainingResult, Tuning

STEPS = 4
TUNING = Tuning(lr=1.0, clip_norm=0.2, scale=256.0)  # the clip acts on every step
_WIDTH, _CLASSES = 32, 8


class Checkup(Recipe):
    """A small classifier with smooth activations, so rounding cannot switch a unit on or off."""

    def __init__(self, batch_size: int) -> None:
        self.batch_size = batch_size

    def model(self) -> nn.Module:
        torch.manual_seed(0)
        blocks = [nn.Sequential(nn.Linear(_WIDTH, _WIDTH), nn.GELU()) for _ in range(2)]
        return nn.Sequential(*blocks, nn.LayerNorm(_WIDTH), nn.Linear(_WIDTH, _CLASSES))

    def train_data(self) -> TensorDataset:
        generator = torch.Generator().manual_seed(0)
        inputs = torch.randn(STEPS * self.batch_size, _WIDTH, generator=generator)
        return TensorDataset(inputs, inputs[:, :_CLASSES].argmax(1))

    def loss(self, model: nn.Module, batch: list[Tensor]) -> Tensor:
        return nn.functional.cross_entropy(model(batch[0]), batch[1])


def train_baseline(recipe: Checkup, device: torch.device) -> Baseline:
    """Train in plain PyTorch: in fp32, on one device, on the undivided batches."""
    model = recipe.model()
    initial = {name: weight.clone() for name, weight in model.state_dict().items()}
    optimizer, norms = torch.optim.SGD(model.to(device).parameters(), TUNING.lr), []
    columns = (column.to(device).split(recipe.batch_size) for column in recipe.train_data().tensors)
    for batch in zip(*columns, strict=True):
        optimizer.zero_grad()
        recipe.loss(model, list(batch)).backward()
        norms.append(float(nn.utils.clip_grad_norm_(model.parameters(), TUNING.clip_norm)))
        optimizer.step()
    return Baseline(initial, list(initial), TrainingResult(model.cpu().state_dict(), norms, {}), {})
