"""The stand-in for Lightning's Trainer that a module finds as `self.trainer`."""

import os
from collections.abc import Callable, Sized
from typing import Any, NoReturn

from launcher.base.errors import Failure
from launcher.base.notices import notice
from launcher.records.plan import Plan
from launcher.running import context


class MissingTrainerAttribute(Failure, AttributeError):
    """Raised when the module uses a Trainer attribute that `TrainerView` does not provide."""


class TrainerView:
    """The commonly read attributes of Lightning's Trainer, without its loop.

    It reports one device, whatever the run really has. The loader's batches are the global batches,
    and the launcher splits them, so the module must not shard its data itself.
    """

    world_size = num_devices = num_nodes = accumulate_grad_batches = 1
    global_rank = local_rank = node_rank = (
        0  # the first two get real values after the loaders exist
    )
    sanity_checking = predicting = fast_dev_run = False
    progress_bar_callback = None

    def __init__(self, plan: Plan, load_training_data: Callable[[], Any]) -> None:
        self._train, self._load = plan.train, load_training_data
        self.is_split = plan.world_size > 1 or plan.train.micro_batch_size is not None
        self.is_global_zero = os.environ.get("RANK", "0") == "0"
        self.max_epochs = plan.train.epochs or -1
        self.max_steps = -1 if plan.train.epochs else plan.train.steps
        self.global_step = self.current_epoch = 0
        self.training, self.validating, self.testing = True, False, False
        self.datamodule: Any = None
        self.model: Any = None
        self.lightning_module: Any = None
        self.val_dataloaders: Any = None
        self.optimizers: list[Any] = []
        self.lr_scheduler_configs: list[Any] = []
        self.callback_metrics: dict[str, Any] = {}
        self.logged_metrics = self.callback_metrics
        self.default_root_dir = self.log_dir = str(context.folder)
        self.logger = _NullLogger("self.logger")
        vars(self.logger).update(log_dir=self.log_dir, save_dir=self.log_dir, name="", version=0)
        self.loggers: list[Any] = []
        self.strategy = _SingleDeviceStrategy(self)
        self.is_in_training_step = False
        self.batch_index = 0

    @property
    def train_dataloader(self) -> Any:
        return self._load()

    @property
    def num_training_batches(self) -> float:
        loader = self._load()
        if not isinstance(loader.dataset, Sized):
            return float("inf")
        is_short = loader.batch_size and len(loader.dataset) % loader.batch_size
        return len(loader) - bool(self._train.drop_last and is_short and not loader.drop_last)

    @property
    def is_last_batch(self) -> bool:
        return self.batch_index + 1 == self.num_training_batches

    @property
    def estimated_stepping_batches(self) -> int:
        if self.max_steps != -1:
            return self.max_steps or 0
        if (count := self.num_training_batches) == float("inf"):
            raise Failure("the training data has no length to count steps by.\nUse train.steps.")
        return int(count) * self.max_epochs

    @property
    def should_stop(self) -> bool:
        return False

    @should_stop.setter
    def should_stop(self, value: bool) -> None:
        if value:
            raise Failure("the module sets trainer.should_stop.\nUse train.patience to end early.")

    def __getattr__(self, name: str) -> NoReturn:
        raise MissingTrainerAttribute(
            f"the module uses trainer.{name}, which the launcher lacks.\n"
            "docs/guides/lightning.md lists what self.trainer has."
        )

    def __deepcopy__(self, memo: Any) -> "TrainerView":
        return self


class _SingleDeviceStrategy:
    """`trainer.strategy`. Hooks see state that is already merged, so collectives are no-ops."""

    def __init__(self, trainer: TrainerView) -> None:
        self._trainer = trainer

    @property
    def root_device(self) -> Any:
        return self._trainer.model.device

    def barrier(self, *_: Any, **__: Any) -> None: ...

    def broadcast(self, value: Any, *_: Any, **__: Any) -> Any:
        return value

    def all_gather(self, tensor: Any, *_: Any, **__: Any) -> Any:
        if self._trainer.is_in_training_step and self._trainer.is_split:
            raise Failure(
                "training_step() calls all_gather(), and has only a part of the batch.\n"
                "Use launcher.gather(), which gives the rows of the whole batch."
            )
        return tensor

    reduce = all_gather


class _NullLogger:
    """`self.logger`. It accepts any call, also on `experiment`, and says that it does nothing."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __bool__(self) -> bool:
        return False

    def __getattr__(self, name: str) -> "_NullLogger":
        if name.startswith("_"):
            raise AttributeError(name)
        return _NullLogger(f"{self._name}.{name}")

    def __call__(self, *_: Any, **__: Any) -> None:
        notice(
            f"{self._name}() does nothing here. Use self.log, or log_text and log_image of "
            "launcher.context, which reach the report and the run's logger."
        )
