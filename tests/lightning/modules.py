"""LightningModules as people write them. They know nothing of the launcher."""

from functools import partial
from pathlib import Path

import lightning
import numpy as np
import torch
from omegaconf import OmegaConf
from torch import nn
from torch.nn import functional
from torch.optim import lr_scheduler
from torch.utils.data import (
    DataLoader,
    IterableDataset,
    TensorDataset,
    get_worker_info,
    random_split,
)
from torchmetrics import MaxMetric, MeanMetric, MetricCollection
from torchmetrics.classification import AUROC, Accuracy, F1Score

CLASSES = {"task": "multiclass", "num_classes": 3}


class Points(lightning.LightningDataModule):
    """17 training samples, so that with a batch of 8 the last step leaves a rank idle."""

    def __init__(self, batch_size=8, sets=1):
        super().__init__()
        self.save_hyperparameters(logger=False)

    def setup(self, stage=None):
        self.per_device = self.hparams.batch_size // self.trainer.world_size
        x = torch.randn(50, 4)
        self.parts = random_split(TensorDataset(x, x[:, :3].argmax(1)), [17, 21, 12])

    def train_dataloader(self):
        return DataLoader(self.parts[0], self.per_device)

    def val_dataloader(self):
        loaders = [DataLoader(part, self.per_device) for part in self.parts[1:]]
        return loaders if self.hparams.sets == 2 else loaders[0]

    def test_dataloader(self):
        return DataLoader(self.parts[2], self.per_device)

    def state_dict(self):
        return {}


def network():
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 3))


class Template(lightning.LightningModule):
    """In the manner of lightning-hydra-template: parts from the config, metrics, and a plateau."""

    def __init__(self, net=None, optimizer=None, scheduler=None):
        super().__init__()
        self.net = net or network()
        self.make_optimizer = optimizer or partial(torch.optim.Adam, lr=0.03)
        plateau = partial(lr_scheduler.ReduceLROnPlateau, factor=0.5, patience=0, threshold=0.3)
        self.make_scheduler = scheduler or plateau
        self.train_f1 = F1Score(**CLASSES, average="macro")
        self.val_loss, self.best = MeanMetric(), MaxMetric()
        self.scores = MetricCollection([Accuracy(**CLASSES), AUROC(**CLASSES)], prefix="val/")

    def on_train_start(self):
        self.best.reset()

    def training_step(self, batch, batch_idx):
        loss = functional.cross_entropy(logits := self.net(batch[0]), batch[1])
        self.train_f1(logits, batch[1])
        self.log("train/f1", self.train_f1, on_step=False, on_epoch=True)
        self.log("train/loss", loss, on_epoch=True, prog_bar=True)
        return loss

    def validation_step(self, batch, batch_idx):
        self.val_loss(functional.cross_entropy(logits := self.net(batch[0]), batch[1]))
        self.scores.update(logits, batch[1])
        self.log("val/loss", self.val_loss)
        self.log_dict(self.scores)

    def on_validation_epoch_end(self):
        self.best(self.scores["MulticlassAccuracy"].compute())
        self.log("val/best", self.best.compute(), sync_dist=True)

    def test_step(self, batch, batch_idx):
        self.log("test/loss", functional.cross_entropy(self.net(batch[0]), batch[1]))

    def configure_optimizers(self):
        optimizer = self.make_optimizer(params=self.trainer.model.parameters())
        scheduler = {"scheduler": self.make_scheduler(optimizer=optimizer), "monitor": "val/loss"}
        return {"optimizer": optimizer, "lr_scheduler": scheduler}


class Plain(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = network()

    def training_step(self, batch):
        return functional.cross_entropy(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1, momentum=0.9)


class Busy(Plain):
    """Groups, a cycle by the step, the counters, hooks that write, and lists of outputs."""

    def __init__(self):
        super().__init__()
        self.seen, self.outputs = [], []

    def on_train_epoch_start(self):
        self.net[0].requires_grad_(self.current_epoch != 1)
        self.net[4].bias.data.mul_(0.5)
        self.smoothing = 0.1 * self.current_epoch

    def training_step(self, batch, batch_idx):
        self.seen.append(batch[1])
        loss = functional.cross_entropy(
            self.net(batch[0]), batch[1], label_smoothing=self.smoothing
        )
        return {"loss": loss * (1 + 0.1 * self.global_step + 0.2 * batch_idx)}

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.net[2].weight.data.clamp_(-0.3, 0.3)

    def on_train_epoch_end(self):
        seen = torch.cat(self.seen).cpu()
        self.log("order", (seen * torch.arange(len(seen))).sum() * 1.0)
        self.seen.clear()

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.outputs.append(logits := self.net(batch[0]))
        self.log("val_loss", functional.cross_entropy(logits, batch[1]))
        self.log("rows", float(len(logits)), reduce_fx="sum")

    def on_validation_epoch_end(self):
        self.log("drift", torch.cat(self.outputs).diff(dim=0).abs().mean())
        self.log("probe", self.net(torch.ones(4, device=self.device)).sum())
        self.outputs.clear()

    def configure_optimizers(self):
        groups = [{"params": self.net[:3].parameters(), "weight_decay": 0.3}]
        optimizer = torch.optim.AdamW([*groups, {"params": self.net[4].parameters()}], eps=1e-6)
        total = self.trainer.estimated_stepping_batches
        cycle = lr_scheduler.OneCycleLR(optimizer, [0.05, 0.01], total_steps=total)
        return [optimizer], [{"scheduler": cycle, "interval": "step"}]


class Stepped(Plain):
    """A scheduler every second epoch, a rate set by hand, and an optimizer of whole tensors."""

    def on_train_epoch_start(self):
        self.optimizers().param_groups[0]["lr"] *= 0.9

    def configure_optimizers(self):
        optimizer = torch.optim.Adagrad(self.parameters(), 0.1, initial_accumulator_value=0.5)
        halving = lr_scheduler.ExponentialLR(optimizer, 0.5)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": halving, "frequency": 2}}


class Scaled(torch.utils.data.Dataset):
    def __init__(self, data):
        self.data, self.scale = data, 0.0

    def __len__(self):
        return len(self.data)

    def __getitem__(self, index):
        return self.data[index][0] * self.scale, self.data[index][1]


class Reacting(Plain):
    """Its hooks change the data, the loss and the optimizer by what the steps have measured."""

    def __init__(self):
        super().__init__()
        self.register_buffer("balance", torch.ones(3))
        self.recall, self.accuracy = Accuracy(**CLASSES, average=None), Accuracy(**CLASSES)

    def setup(self, stage):
        parts = self.trainer.datamodule.parts
        parts[0] = Scaled(parts[0])

    def on_train_epoch_start(self):
        self.trainer.datamodule.parts[0].scale = 1.0 + self.current_epoch
        if self.current_epoch:
            self.balance.copy_(2 - self.recall.compute())
            self.recall.reset()

    def training_step(self, batch):
        self.recall.update(logits := self.net(batch[0]), batch[1])
        each = functional.cross_entropy(logits, batch[1], reduction="none")
        self.accuracy(logits, batch[1])
        self.log("train/loss", loss := (each * self.balance[batch[1]]).mean())
        self.log("nominal", loss, on_step=False, on_epoch=True, batch_size=8)
        self.log("rows", float(len(each)), reduce_fx="sum", on_step=False, on_epoch=True)
        self.log("train/loss_step", self.accuracy)
        return loss

    def on_train_batch_end(self, *_):
        momentum = self.trainer.callback_metrics["train/loss"].sigmoid().item()
        self.optimizers().optimizer.param_groups[0]["momentum"] = momentum

    def on_train_epoch_end(self):
        self.log("since_reset", self.accuracy.compute())

    def validation_step(self, batch):
        self.log("val_kl_loss", 9.0)
        self.log("val_loss", functional.cross_entropy(self.net(batch[0]), batch[1]))

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        plateau = lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0, threshold=0.5)
        return {"optimizer": optimizer, "lr_scheduler": plateau, "monitor": "nominal"}


class CountingCorrect(Plain):
    def __init__(self):
        super().__init__()
        self.net.insert(1, nn.BatchNorm1d(8))
        self.correct = 0

    def on_train_epoch_start(self):
        if self.current_epoch == 1:
            self.net[1].eval()
            self.optimizers().param_groups[0]["momentum"] = 0.5

    def training_step(self, batch):
        return super().training_step([tensor.repeat_interleave(2, 0) for tensor in batch])

    def validation_step(self, batch):
        self.correct += len(batch[0])
        self.log("val_loss", self.training_step(batch))


class Growing(Plain):
    def on_train_epoch_end(self):
        self.optimizers().add_param_group({"params": [nn.Parameter(torch.zeros(1))]})


class Forgetting(Plain):
    def on_train_epoch_end(self):
        self.optimizers().state.clear()


class Sampling(Plain):
    def on_train_epoch_end(self):
        self.net(torch.ones(4))


class Manual(Plain):
    def training_step(self, batch):
        self.manual_backward(super().training_step(batch))


class ManualFlag(Plain):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False


class Clipping(Plain):
    def configure_gradient_clipping(self, *args, **kwargs): ...


class Pruning(Plain):
    def on_train_epoch_end(self):
        self.net[0].weight.data[0] = 0


class Peeking(Plain):
    def on_train_batch_start(self, batch, batch_idx):
        if batch_idx:
            self.size = len(batch)


class Curious(Plain):
    def on_train_epoch_end(self):
        print(self.trainer.checkpoint_callback)


class Imbalanced(Plain):
    """Class weights, ignored labels, BatchNorm, and a list where the optimizer wants a tuple."""

    def __init__(self):
        super().__init__()
        self.net.insert(1, nn.BatchNorm1d(8))
        self.net[0].bias = None
        self.accuracy = Accuracy(**CLASSES)

    def training_step(self, batch):
        x, labels = (tensor.repeat_interleave(2, 0) for tensor in batch)
        scores = self.net(
            x * torch.tensor([1.0, 0.5], device=x.device).repeat(len(batch[0]))[:, None]
        )
        self.accuracy.update(scores, labels)
        self.log("accuracy", self.accuracy, on_step=False, on_epoch=True)
        self.log("seen", float(len(x)), reduce_fx="sum", on_step=False, on_epoch=True)
        labels = labels.masked_fill((x[:, 3] > 1) & (self.current_epoch > 0), -100)
        return functional.cross_entropy(scores, labels, scores.new_tensor([1.0, 9.0, 2.0]))

    def configure_optimizers(self):
        return torch.optim.RAdam(self.parameters(), 0.1, betas=OmegaConf.create([0.9, 0.95]))


class Scorer:
    def __init__(self):
        self.losses = []


class Bookkeeping(Plain):
    """Its validation uses a dictionary, a table, a helper, a collective and files, and its result
    steers the training.
    """

    factor = 1.0

    def training_step(self, batch):
        return self.factor * super().training_step(batch)

    def on_validation_epoch_start(self):
        self.by_id, self.table, self.scorer = {}, np.zeros((3, 3)), Scorer()

    def validation_step(self, batch, index):
        scores = self.net(batch[0]).float()
        for row, (guess, truth) in enumerate(zip(scores.argmax(1), batch[1], strict=True)):
            self.by_id[index, row] = int(guess)
            self.table[int(truth), int(guess)] += 1
        losses = self.all_gather(functional.cross_entropy(scores, batch[1], reduction="none"))
        if self.trainer.is_global_zero:
            self.scorer.losses += losses.flatten().tolist()
        with Path(self.trainer.default_root_dir, "rows.txt").open("a") as file:
            file.write("row\n" * len(scores))

    def on_validation_epoch_end(self):
        loss = float(np.mean(self.scorer.losses))
        self.log_dict(
            {"val_loss": loss, "seen": float(len(self.by_id)), "right": self.table.trace()}
        )
        self.factor = loss
        self.optimizers().param_groups[0]["lr"] *= 0.8
        torch.save(self.state_dict(), Path(self.trainer.default_root_dir, "last.pt"))


def count(batch):
    return len(batch[1])


class ByWorker(IterableDataset):
    def __iter__(self):
        info, x = get_worker_info(), torch.arange(64.0).view(16, 4) / 64
        return ((x[i] + self.shift, i % 3) for i in range(info.id, 16, info.num_workers))


def start_worker(number):
    get_worker_info().dataset.shift = 1.0


class Streaming(Plain):
    def train_dataloader(self):
        return DataLoader(ByWorker(), 8, num_workers=2, worker_init_fn=start_worker)

    def training_step(self, batch):
        self.log("total", batch[0].sum(), reduce_fx="sum", on_step=False, on_epoch=True)
        return super().training_step(batch)
