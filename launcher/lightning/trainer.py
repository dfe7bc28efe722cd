"""The stand-in for Lightning's Trainer that a module finds as `self.trainer`."""

import importlib
import math
import os
from collections.abc import Callable, Mapping, Sized
from typing import Any, NoReturn

from launcher.base.errors import Failure
from launcher.base.notices import notice
from launcher.lightning.options import TrainerOptions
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
    sanity_checking = fast_dev_run = False
    progress_bar_callback = None

    def __init__(
        self,
        plan: Plan,
        options: TrainerOptions,
        package: str,
        load_training_data: Callable[[], Any],
    ) -> None:
        self._train, self._load = plan.train, load_training_data
        self.is_split = plan.world_size > 1 or plan.train.micro_batch_size is not None
        self.is_global_zero = os.environ.get("RANK", "0") == "0"
        self.max_epochs = plan.train.epochs or -1
        limits = filter(None, [options.max_steps, not plan.train.epochs and plan.train.steps])
        self.max_steps = min(limits, default=-1)
        self.min_epochs, self.min_steps = options.min_epochs, options.min_steps
        self.val_check_interval = options.val_check_interval or 1.0
        self.check_val_every_n_epoch = options.check_val_every_n_epoch
        if isinstance(plan.train.eval_every, int):
            self.val_check_interval, self.check_val_every_n_epoch = plan.train.eval_every, None
        self.log_every_n_steps = plan.train.log_every
        self.global_step = self.current_epoch = 0
        self.should_stop = False
        self._states = importlib.import_module(f"{package}.trainer.states")
        self.state = self._states.TrainerState(self._states.TrainerStatus.RUNNING)
        self.enter("training")
        self.callbacks: list[Any] = []
        self.datamodule: Any = None
        self.model: Any = None
        self.lightning_module: Any = None
        self.val_dataloaders = self.test_dataloaders = self.predict_dataloaders = None
        self.optimizers: list[Any] = []
        self.lr_scheduler_configs: list[Any] = []
        self.callback_metrics: dict[str, Any] = {}
        self.logged_metrics = self.callback_metrics
        self.default_root_dir = self.log_dir = str(context.folder)
        self.logger = _RunLogger(self)
        self.loggers = [self.logger]
        self.strategy = _SingleDeviceStrategy(self)
        self.is_in_training_step = False
        self.batch_index = 0

    def enter(self, stage: str) -> None:
        """Say which loop is running: "training", "validation", "test" or "predict"."""
        self.training, self.validating, self.testing, self.predicting = (
            stage == each for each in ("training", "validation", "test", "predict")
        )
        name = {"training": "train", "validation": "validate"}.get(stage, stage)
        self.state.stage = self._states.RunningStage(name)
        self.state.fn = self._states.TrainerFn("fit" if name in ("train", "validate") else name)

    def may_stop(self, ends_epoch: bool) -> bool:
        """Whether `should_stop` is to be honoured by now, as `min_epochs` and `min_steps` say."""
        epochs = self.current_epoch + ends_epoch
        return epochs >= (self.min_epochs or 0) and self.global_step >= (self.min_steps or 0)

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
        by_epochs = self.num_training_batches * self.max_epochs if self.max_epochs > 0 else math.inf
        if (
            steps := min(by_epochs, self.max_steps if self.max_steps > 0 else math.inf)
        ) == math.inf:
            raise Failure("the training data has no length to count steps by.\nUse train.steps.")
        return int(steps)

    def __getattr__(self, name: str) -> NoReturn:
        raise MissingTrainerAttribute(
            f"a hook uses trainer.{name}, which the launcher lacks.\n"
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
    reduce_boolean_decision = broadcast


class _NullLogger:
    """Accepts any call, also on its attributes, and says that it does nothing."""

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


class _RunLogger(_NullLogger):
    """`self.logger`, of which only `log_metrics` does anything: what `self.log_dict` does."""

    name, version = "", 0

    def __init__(self, trainer: TrainerView) -> None:
        super().__init__("self.logger")
        self._trainer = trainer
        self.log_dir = self.save_dir = trainer.log_dir

    def __bool__(self) -> bool:
        return True

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        for name, value in metrics.items():
            self._trainer.lightning_module.log(name, value)
