"""The tiny MLP as a LightningModule, and a callback of Lightning's that reads nothing."""

from typing import Any

import lightning
from torch import Tensor
from torch.utils.data import DataLoader

from benchmarks.workloads import TinyMLP, adamw


class Module(lightning.LightningModule):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.workload = TinyMLP()
        self.net = self.workload.model()

    def train_dataloader(self) -> DataLoader[Any]:
        return DataLoader(self.workload.train_data(), self.workload.batch_size, shuffle=True)

    def training_step(self, batch: list[Tensor]) -> Tensor:
        return self.workload.loss(self.net, batch)

    def configure_optimizers(self) -> Any:
        return adamw(self)


class CountingSteps(lightning.Callback):  # type: ignore[misc]
    steps = 0

    def on_train_batch_end(self, *unused: Any) -> None:
        self.steps += 1
