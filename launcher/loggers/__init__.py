"""Loggers copy the rows of metrics.jsonl elsewhere. An error in one never ends a run."""

from launcher.loggers.base import Logger
from launcher.loggers.tensorboard import TensorBoard
from launcher.loggers.wandb import WandB

__all__ = ["Logger", "TensorBoard", "WandB"]
