"""The code of the project in template/, and its own training script, which runs on Lightning."""

import json
import os
import warnings
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import hydra
import lightning
import torch
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from lightning.pytorch.utilities import rank_zero_only
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics import MaxMetric, MeanMetric
from torchmetrics.classification import Accuracy

TEMPLATE = Path(__file__).with_name("template")


class Stored(lightning.LightningDataModule):
    def __init__(self, data_dir, batch_size):
        super().__init__()
        self.save_hyperparameters(logger=False)
        assert Path(data_dir).is_absolute()

    def part(self, seed, size):
        x = torch.randn(size, 4, generator=torch.Generator().manual_seed(seed))
        noisy = x[:, :3] + x[:, 3:] * torch.arange(3.0).roll(seed)
        return DataLoader(TensorDataset(x, noisy.argmax(1)), self.hparams.batch_size)

    def train_dataloader(self):
        return self.part(0, 24)

    def val_dataloader(self):
        return self.part(1, 14)

    def test_dataloader(self):
        return self.part(2, 11)

    predict_dataloader = test_dataloader


def normed_network(width):
    return nn.Sequential(nn.Linear(4, width), nn.BatchNorm1d(width), nn.Tanh(), nn.Linear(width, 3))


class Classifier(lightning.LightningModule):
    def __init__(self, net, optimizer, scheduler):
        super().__init__()
        self.save_hyperparameters(logger=False)
        self.net, self.smoothing = net, 0.0
        self.val_loss, self.best = MeanMetric(), MaxMetric()
        self.val_acc, self.test_acc = (Accuracy("multiclass", num_classes=3) for _ in range(2))

    def training_step(self, batch, batch_idx):
        logits = self.net(batch[0])
        loss = functional.cross_entropy(logits, batch[1], label_smoothing=self.smoothing)
        self.log("train/loss", loss, on_step=False, on_epoch=True)
        return {"loss": loss, "guesses": logits.argmax(1)}

    def validation_step(self, batch, batch_idx):
        self.val_loss(functional.cross_entropy(logits := self.net(batch[0]), batch[1]))
        self.val_acc(logits, batch[1])
        self.log_dict({"val/loss": self.val_loss, "val/acc": self.val_acc})

    def on_validation_epoch_end(self):
        self.best(self.val_acc.compute())
        self.log("val/acc_best", self.best.compute())

    def test_step(self, batch, batch_idx):
        self.test_acc(logits := self.net(batch[0]), batch[1])
        self.log("test/loss", functional.cross_entropy(logits, batch[1]))
        self.log("test/acc", self.test_acc)

    def predict_step(self, batch, batch_idx):
        return {"logits": self.net(batch[0]), "label": batch[1]}

    def configure_optimizers(self):
        optimizer = self.hparams.optimizer(params=self.trainer.model.parameters())
        scheduler = {
            "scheduler": self.hparams.scheduler(optimizer=optimizer),
            "monitor": "val/loss",
        }
        return {"optimizer": optimizer, "lr_scheduler": scheduler}


class Smoothing(lightning.Callback):
    """What the validation sets in it steers the training. It has no `state_dict`."""

    def __init__(self, epochs):
        self.epochs, self.worst = epochs, 0.0

    def on_validation_batch_end(self, trainer, pl_module, outputs, batch, batch_idx):
        self.worst += batch[0].abs().max().item() / 100

    def on_train_epoch_start(self, trainer, pl_module):
        pl_module.smoothing = min(0.5, self.worst + trainer.current_epoch / self.epochs / 10)


class Watcher(lightning.Callback):
    """It reads the weights, the batch and the outputs, logs, keeps state and writes a file."""

    def __init__(self, folder):
        self.folder, self.right, self.losses = folder, 0, []

    def on_train_batch_end(self, trainer, pl_module, outputs, batch, batch_idx):
        self.right += int((outputs["guesses"] == batch[1]).sum())
        self.losses.append(outputs["loss"].item())
        pl_module.log("right", float(self.right))

    def on_train_epoch_end(self, trainer, pl_module):
        pl_module.log("size", sum(p.square().sum() for p in pl_module.parameters()))

    @rank_zero_only
    def on_train_end(self, trainer, pl_module):
        with Path(self.folder, "losses.jsonl").open("a") as file:
            print(json.dumps(self.losses), file=file)

    def state_dict(self):
        return {"right": self.right, "losses": self.losses}

    def load_state_dict(self, state):
        self.right, self.losses = state["right"], state["losses"]


class Epochs(lightning.Callback):
    def __init__(self):
        self.validations, self.last = [], {}

    def on_validation_end(self, trainer, module):
        logged = trainer.callback_metrics.items()
        self.validations.append({n: float(v) for n, v in logged if n.startswith("val/")})

    def on_train_end(self, trainer, module):
        self.last = {name: float(value) for name, value in trainer.callback_metrics.items()}


class Reference(NamedTuple):
    initial: dict
    weights: dict  # that were tested
    steps: int
    validations: list
    last: dict
    tested: dict
    module: nn.Module


def on_lightning(folder, *overrides):
    """What the template's `src/train.py` does."""
    for group in ("hydra/hydra_logging", "hydra/job_logging"):
        ConfigStore.instance().store("colorlog", {}, group)
    earlier, paths = GlobalHydra.instance().hydra, ["root_dir", "output_dir"]
    GlobalHydra.instance().clear()
    with hydra.initialize_config_dir(str(TEMPLATE / "configs"), version_base="1.3"):
        config = hydra.compose("train", [*overrides, *(f"paths.{k}='{folder}'" for k in paths)])
    GlobalHydra.instance().hydra = earlier
    Path(folder).mkdir(exist_ok=True)
    with (
        torch.random.fork_rng(),
        warnings.catch_warnings(),
        torch.autograd.set_detect_anomaly(False),
        patch.dict(os.environ, TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD="1"),  # a .ckpt holds the config
    ):
        warnings.simplefilter("ignore")
        torch.manual_seed(config.seed)
        data, module = (hydra.utils.instantiate(config[key]) for key in ("data", "model"))
        initial = {name: p.detach().clone() for name, p in module.named_parameters()}
        callbacks = [hydra.utils.instantiate(c) for c in (config.callbacks or {}).values() if c]
        trainer = hydra.utils.instantiate(config.trainer, _partial_=True)(
            callbacks=[*callbacks, epochs := Epochs()], logger=False
        )
        trainer.fit(module, data, ckpt_path=config.ckpt_path)
        steps, saver = trainer.global_step, trainer.checkpoint_callback
        best = saver and saver.monitor and saver.best_model_path
        (tested,) = trainer.test(module, data, best or None, verbose=False)
    weights = module.state_dict()
    return Reference(initial, weights, steps, epochs.validations, epochs.last, tested, module)
