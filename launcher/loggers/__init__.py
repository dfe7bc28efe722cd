"""Logger plugins, chosen with `logger=`: they copy the rows of metrics.jsonl to other tools.

base.py says what to override. An error in a logger never ends a run.
"""

from launcher.loggers.base import Logger
from launcher.loggers.mlflow import MLflow
from launcher.loggers.several import Several
from launcher.loggers.tensorboard import TensorBoard
from launcher.loggers.wandb import WandB

__all__ = ["Logger", "MLflow", "Several", "TensorBoard", "WandB"]
