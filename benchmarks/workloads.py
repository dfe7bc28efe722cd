"""What is trained. The peers take their model, data and loss from these same recipes."""

import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import Dataset, TensorDataset

from benchmarks.turns import Stopwatch
from launcher import Callback, Mixture, Recipe, TokenShards
from recipes.gpt import GPT

LR, CLIP, LOG_EVERY = 1e-3, 1.0, 10  # the launcher's defaults
_SAMPLES, _VOCABULARY = 8192, 65


def _synchronise() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def adamw(model: nn.Module) -> torch.optim.AdamW:
    """The launcher's default optimizer. Every contender gets it, so that only the loops differ."""
    return torch.optim.AdamW(model.parameters(), LR, fused=True)


class Workload(Recipe):
    batch_size: int  # as in its YAML file

    def __init__(self) -> None:
        self._tick = torch.compiler.disable(Stopwatch(_synchronise).tick)

    def loss(self, model: nn.Module, batch: list[Tensor]) -> Tensor:
        self._tick()
        inputs, targets = batch
        return functional.cross_entropy(model(inputs).flatten(0, -2), targets.flatten())

    def batches(self, steps: int, rank: int = 0, ranks: int = 1) -> Iterator[list[Tensor]]:
        """Shuffled batches for a peer, gathered as the launcher gathers a TensorDataset's."""
        data = self.train_data()
        assert isinstance(data, TensorDataset)
        generator = torch.Generator().manual_seed(0)
        for step in range(steps):
            if not (place := step % (len(data) // self.batch_size)):
                order = torch.randperm(len(data), generator=generator)
                order = order.view(-1, ranks, self.batch_size // ranks)[:, rank]
            indices = order[place]
            yield [tensor.index_select(0, indices) for tensor in data.tensors]


class TinyMLP(Workload):
    batch_size = 32

    def model(self) -> nn.Module:
        return nn.Sequential(
            nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10)
        )

    def train_data(self) -> Dataset[tuple[Tensor, ...]]:
        return TensorDataset(torch.randn(_SAMPLES, 32), torch.randint(10, (_SAMPLES,)))


class WaitingMLP(TinyMLP):
    """A trial of a chosen length, whose host is idle, as it mostly is beside a GPU."""

    def __init__(self, seconds: float) -> None:
        super().__init__()
        self.seconds = seconds

    def prepare(self) -> None:
        time.sleep(self.seconds)

    def eval_data(self) -> Any:
        generator = torch.Generator().manual_seed(1)
        inputs = torch.randn(self.batch_size, 32, generator=generator)
        return TensorDataset(inputs, torch.randint(10, (self.batch_size,), generator=generator))


class SmallGPT(Workload):
    batch_size = 16
    layers, width, context = 2, 128, 64

    def model(self) -> nn.Module:
        return GPT(_VOCABULARY, self.layers, 4, self.width, self.context, dropout=0.0)

    def train_data(self) -> Dataset[tuple[Tensor, ...]]:
        tokens = torch.randint(_VOCABULARY, (_SAMPLES, self.context + 1))
        return TensorDataset(tokens[:, :-1].contiguous(), tokens[:, 1:].contiguous())


class TracedGPT(SmallGPT):
    """The second rank writes down when each step begins, for the benchmarks of restarts."""

    def loss(self, model: nn.Module, batch: list[Tensor]) -> Tensor:
        if os.environ["RANK"] == "1" and torch.is_grad_enabled():
            with Path(os.environ["BENCH_TRACE"]).open("a") as trace:
                trace.write(f"{time.time()} {self.step} {os.getpid()}\n")
        return super().loss(model, batch)


class LargeGPT(SmallGPT):
    """101 million parameters, and so few tokens that activations do not count."""

    batch_size = 2
    layers, width, context = 8, 1024, 8


class DeepGPT(SmallGPT):
    """25 million parameters, and about as much again for each of activations and optimizer."""

    layers, width, context = 8, 512, 128


class NarrowGPT(SmallGPT):
    """14 million parameters, which eight simulated GPUs can step in seconds."""

    batch_size = 8
    layers, width, context = 8, 384, 16


class Masked(SmallGPT):
    """The small GPT with 48 MB of buffers that never change, as causal masks do not."""

    def model(self) -> nn.Module:
        model = super().model()
        for number in range(12):
            model.register_buffer(f"mask_{number}", torch.ones(1000, 1000).tril())
        return model


class Llama7B(Recipe):
    """A 7 B Llama for `estimate`. It is never trained."""

    def model(self) -> nn.Module:
        from transformers import LlamaConfig, LlamaForCausalLM

        model: nn.Module = LlamaForCausalLM(LlamaConfig(use_cache=False))
        return model

    def train_data(self) -> Dataset[tuple[Tensor, ...]]:
        return TensorDataset(torch.randint(32000, (256, 4096)))

    def loss(self, model: nn.Module, batch: list[Tensor]) -> Tensor:
        loss: Tensor = model(batch[0], labels=batch[0]).loss
        return loss


class _Computed(Dataset[tuple[Tensor, ...]]):
    def __init__(self, size: int) -> None:
        self.size = size

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, index: int) -> tuple[Tensor, ...]:
        return ((index >> torch.arange(32)) & 1).float(), torch.tensor(index % 10)


class ManySamples(TinyMLP):
    """Its samples are computed from their index, so any memory that grows is the launcher's."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = size

    def train_data(self) -> Dataset[tuple[Tensor, ...]]:
        return _Computed(self.size)


class MixedShards(Workload):
    """A bigram model on two sources of token shards in `folder`."""

    def __init__(self, folder: str) -> None:
        super().__init__()
        self.folder = folder

    def model(self) -> nn.Module:
        return nn.Embedding(_VOCABULARY, _VOCABULARY)

    def train_data(self) -> Any:
        sources = {n: TokenShards(f"{self.folder}/{n}-*.bin", 257, "uint16") for n in "ab"}
        return Mixture(sources, {"a": 0.7, "b": 0.3})

    def collate(self, samples: list[Tensor]) -> list[Tensor]:
        return [(tokens := torch.stack(samples))[:, :-1], tokens[:, 1:]]


class CountingSteps(Callback):
    steps = 0

    def on_step_end(self, metrics: Any) -> None:
        self.steps += 1


WORKLOADS: dict[str, type[TinyMLP | SmallGPT]] = {
    "mlp": TinyMLP,
    "gpt": SmallGPT,
    "large": LargeGPT,
    "narrow": NarrowGPT,
}
