"""A small convolutional network on scikit-learn's 8 by 8 handwritten digits."""

from functools import cache

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import Dataset, TensorDataset

from launcher import Recipe, Refusal
from launcher.plugins import require
from launcher.values import Count, Fraction

_CLASSES = 10
_SAMPLES = 1797
_SPLIT_SEED = 0  # its own, so that runs with different seeds are judged on the same digits

Pair = tuple[Tensor, Tensor]


@cache
def load_digits() -> Pair:
    """The images, with pixels from 0 to 1, and their labels, in one fixed shuffled order."""
    from sklearn import datasets

    pixels, labels = map(torch.from_numpy, datasets.load_digits(return_X_y=True))
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(_SPLIT_SEED))
    return pixels[order].float().view(-1, 1, 8, 8) / 16, labels[order].long()


class Augmented(Dataset[Pair]):
    """Half of the images move by up to a pixel, and all get a little noise."""

    def __init__(self, images: Tensor, labels: Tensor) -> None:
        self.padded = functional.pad(images, (1, 1, 1, 1))
        self.labels = labels

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> Pair:
        top, left = torch.randint(3, (2,)).tolist() if torch.rand(()) < 0.5 else (1, 1)
        image = self.padded[index, :, top : top + 8, left : left + 8]
        return image + 0.05 * torch.randn_like(image), self.labels[index]


class Digits(Recipe):
    """Classifies the digits, and reports accuracy and macro F1 on the `held_out` part."""

    def __init__(self, width: Count = 32, held_out: Fraction = 0.2) -> None:
        self.width = width
        self.held_out = round(held_out * _SAMPLES)

    def check(self) -> None:
        require("recipe=digits", "scikit-learn")
        if not 0 < self.held_out < _SAMPLES:
            raise Refusal("recipe.held_out must leave digits both to train and to evaluate on.")

    def model(self) -> nn.Module:
        def layer(inputs: int, outputs: int) -> nn.Module:
            convolution = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
            return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU())

        wide = 2 * self.width
        return nn.Sequential(
            *(layer(1, self.width), layer(self.width, wide), nn.MaxPool2d(2)),
            *(layer(wide, wide), nn.Flatten(), nn.Linear(wide * 4 * 4, _CLASSES)),
        )

    def train_data(self) -> Augmented:
        return Augmented(*(tensor[self.held_out :] for tensor in load_digits()))

    def eval_data(self) -> TensorDataset:
        return TensorDataset(*(tensor[: self.held_out] for tensor in load_digits()))

    def loss(self, model: nn.Module, batch: Pair) -> dict[str, Tensor]:
        images, labels = batch
        logits = model(images)
        accuracy = (logits.argmax(1) == labels).float().mean()
        return {"loss": functional.cross_entropy(logits, labels), "accuracy": accuracy}

    def predict(self, model: nn.Module, batch: Pair) -> Pair:
        images, labels = batch
        return model(images).argmax(1), labels

    def score(self, predictions: Pair) -> dict[str, float]:
        from sklearn.metrics import f1_score

        guesses, labels = predictions
        return {"macro_f1": f1_score(labels, guesses, average="macro")}
