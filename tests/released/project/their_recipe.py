"""A recipe written against release 0.1.0. It defines every method that `Recipe` had."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import TensorDataset

from launcher import Recipe, Refusal, Unsupported
from launcher.cache import cached
from launcher.text import existing_file, read_chunks, read_json_lines, read_lines


class Theirs(Recipe):
    def __init__(
        self,
        data: str,
        folder: Path,
        sizes: dict,
        shape: tuple[int, int],
        activation: Callable[..., Any],
        norm: Callable[..., Any] | None = None,
        penalty: Callable[..., Any] = functional.mse_loss,
        head: nn.Module | None = None,
        extras=None,
        tag: str = "",
        rate: float = 1.0,
    ):
        # Names that a later release might want for itself.
        self.folder, self.epoch, self.phases, self.after_step = folder, "mine", ["mine"], "mine"
        self.data = existing_file("recipe.data", data)
        self.sizes, self.activation, self.norm = sizes, activation, norm
        self.penalty, self.head = penalty, head
        self.given = {
            "folder": isinstance(folder, Path),
            "sizes": [type(sizes).__name__, type(sizes["hidden"]).__name__],
            "shape": type(shape).__name__,
            "activation": activation is nn.Tanh,
            "norm": [norm.func.__name__, norm.keywords],
            "penalty": penalty is functional.l1_loss,
            "head": type(head).__name__,
            "extras": [type(extras).__name__, type(extras["layers"][0]).__name__, extras["text"]],
            "tag": tag,
            "rate": type(rate).__name__,
        }

    def encode(self, record):
        return [len(record["text"]) / 10, record["text"].count("o") / 2]

    def check(self):
        if self.sizes["hidden"][0] < 1:
            raise Refusal("recipe.sizes.hidden must be positive.")
        if self.sizes["hidden"][0] > 100:
            raise Unsupported("recipe.sizes.hidden is too wide.")

    def _encoded(self):
        def build(folder):
            assert "".join(read_chunks(self.data)).count("\n") == len(list(read_lines(self.data)))
            rows = [self.encode(record) for _, record in read_json_lines(self.data)]
            (folder / "rows.json").write_text(json.dumps(rows))

        rows = json.loads((cached("theirs", [self.data], build) / "rows.json").read_text())
        return torch.tensor(rows)

    def prepare(self):
        self._encoded()

    def model(self):
        (width,) = self.sizes["hidden"]
        with torch.device("meta"):
            body = nn.Sequential(nn.Linear(2, width), self.norm(width), self.activation())
            return nn.ModuleDict({"body": body, "out": nn.Linear(width, 1)})

    def init_weights(self, module):
        super().init_weights(module)
        if isinstance(module, nn.Linear):
            nn.init.constant_(module.bias, 0.25)

    def blocks(self, model):
        return [model.body]

    def parameter_groups(self, model):
        return [{"params": model.body.parameters()}, {"params": model.out.parameters(), "lr": 0.02}]

    def train_data(self):
        rows = self._encoded()
        return TensorDataset(rows, rows.sum(1, keepdim=True).sin())

    eval_data = train_data

    def collate(self, samples):
        return dict(zip("xy", super().collate(samples), strict=True))

    def weight(self, batch):
        return len(batch["x"])

    def predict(self, model, batch):
        return self.head(model.out(model.body(batch["x"])))

    def loss(self, model, batch):
        loss = self.penalty(self.predict(model, batch).float(), batch["y"])
        return {"loss": loss, "when": torch.tensor(float(self.step))}

    def score(self, predictions):
        return {"rows": len(predictions)}

    def export(self, model, folder):
        mine = [str(self.folder), self.epoch, self.phases, self.after_step]
        (folder / "recipe.json").write_text(json.dumps({**self.given, "mine": mine}))
