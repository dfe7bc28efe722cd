"""The plain single-process fp32 loop that strategies must match. It shares no code with ours."""

import itertools
import math
from dataclasses import dataclass, field
from functools import cache

import torch

TOLERANCE = {"32": 1e-5, "16": 5e-3, "bf16": 3e-2, "16-true": 1e-1, "bf16-true": 1e-1}
OPTIMIZERS = {
    "sgd": (torch.optim.SGD, {"lr": 0.3, "momentum": 0.8, "weight_decay": 0.01}),
    "adamw": (torch.optim.AdamW, {"lr": 0.02, "eps": 1e-2, "weight_decay": 0.1}),
}


@dataclass(frozen=True)
class Setting:
    optimizer: str = "sgd"
    steps: int = 9
    batch_size: int = 7
    micro_batch_size: int | None = None  # only for recipes whose result depends on it
    clip_norm: float | None = 0.5
    clip_value: float | None = None

    def overrides(self):
        names = ("steps", "batch_size", "micro_batch_size", "clip_norm", "clip_value")
        return [
            f"optimizer={self.optimizer}",
            *(f"optimizer.{key}={value}" for key, value in OPTIMIZERS[self.optimizer][1].items()),
            *(f"train.{name}={getattr(self, name) or 'null'}" for name in names),
            *("train.shuffle=false", "scheduler=linear", "scheduler.warmup_steps=2"),
        ]


@dataclass
class Expected:
    initial: dict
    weights: dict = field(default_factory=dict)
    rows: list = field(default_factory=list)
    model: torch.nn.Module | None = None


@cache
def plain_run(recipe_class, setting, **arguments):
    recipe = recipe_class(**arguments)
    model, data = recipe.model().train(), recipe.train_data()
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    expected = Expected({name: p.detach().clone() for name, p in trained.items()}, model=model)
    kind, options = OPTIMIZERS[setting.optimizer]
    optimizer = kind(recipe.parameter_groups(model), **options)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda n: (n + 1) / 2 if n < 2 else 1 - (n - 2) / (setting.steps - 2)
    )
    batches = itertools.cycle(torch.arange(len(data)).split(setting.batch_size))
    for recipe.step in range(1, setting.steps + 1):
        indices = next(batches)
        buffers = [buffer.clone() for buffer in model.buffers()]
        loss = 0
        for part in indices.split(setting.micro_batch_size or len(indices)):
            means = recipe.loss(model, recipe.collate([data[int(index)] for index in part]))
            loss += means["loss"] * len(part) / len(indices)
        loss.backward()
        norm = float(
            torch.nn.utils.clip_grad_norm_(trained.values(), setting.clip_norm or math.inf)
        )
        if setting.clip_value:
            torch.nn.utils.clip_grad_value_(trained.values(), setting.clip_value)
        expected.rows.append(
            {
                "loss": loss.item(),
                "grad_norm": norm,
                "lr": optimizer.param_groups[0]["lr"],
                "skipped": not math.isfinite(norm),
            }
        )
        if math.isfinite(norm):
            optimizer.step()
            schedule.step()
        else:
            for buffer, before in zip(model.buffers(), buffers, strict=True):
                buffer.copy_(before)
        optimizer.zero_grad()
    expected.weights = model.state_dict()
    return expected
