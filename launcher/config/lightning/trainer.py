"""What the arguments of Lightning's Trainer, and its loggers, are in the launcher's config."""

import re
from dataclasses import dataclass, field
from typing import Any

from launcher.base.errors import Refusal, Unsupported, some
from launcher.config.lightning.callbacks import Node, class_of
from launcher.config.overrides import logger_option
from launcher.records.settings import Config

_MOST_EPOCHS = 1000  # Lightning's own, for a Trainer that is given no length
_FOR_RECIPE = (
    *("min_epochs", "min_steps", "accumulate_grad_batches", "overfit_batches", "detect_anomaly"),
    *(f"limit_{stage}_batches" for stage in ("train", "val", "test", "predict")),
    *("check_val_every_n_epoch", "val_check_interval"),
)
# These change only what is shown, where it is written, or what the launcher decides by itself.
_PASSED_OVER = (
    *("_target_", "_convert_", "default_root_dir", "num_sanity_val_steps", "inference_mode"),
    *("enable_checkpointing", "enable_progress_bar", "enable_model_summary", "barebones"),
    *("enable_autolog_hparams", "use_distributed_sampler", "sync_batchnorm", "benchmark"),
)
_HARDWARE = {"auto": "auto", "cpu": "cpu", "gpu": "cuda", "cuda": "cuda", "hpu": "hpu"}
_DEEPSPEED = re.compile(r"deepspeed(?:_stage_(\d)(_offload)?)?")
# For each logger of Lightning's, the launcher's, and its keys by Lightning's arguments.
_LOGGERS: dict[str, tuple[str, dict[str, str]]] = {
    "CSVLogger": ("none", {}),  # metrics.jsonl has its rows
    "TensorBoardLogger": ("tensorboard", {}),
    "WandbLogger": (
        "wandb",
        {k: k for k in ("project", "entity", "name", "group", "tags", "mode")},
    ),
    "MLFlowLogger": (
        "mlflow",
        {
            "experiment_name": "experiment",
            "run_name": "name",
            "tracking_uri": "tracking_uri",
            "tags": "tags",
        },
    ),
}


@dataclass
class Translation:
    """The launcher's options by group, and its values by their dotted keys."""

    options: dict[str, str] = field(default_factory=dict)
    values: Config = field(default_factory=dict)
    notices: list[str] = field(default_factory=list)

    def add_trainer(self, given: Node) -> None:
        """`given` has the Trainer's arguments, resolved."""
        left = {key: value for key, value in given.items() if key not in _PASSED_OVER}
        self._add_hardware(left)
        self._add_strategy(left.pop("strategy", None) or "auto")
        if precision := left.pop("precision", None):
            self.options["precision"] = (
                "fp8" if precision == "transformer-engine" else str(precision)
            )
        self.values |= {f"recipe.trainer.{k}": left.pop(k) for k in _FOR_RECIPE if k in left}
        self._add_length(left)
        is_by_value = left.pop("gradient_clip_algorithm", None) == "value"
        limit = left.pop("gradient_clip_val", None) or None
        self.values["train.clip_value" if is_by_value else "train.clip_norm"] = limit
        if every := left.pop("log_every_n_steps", None):
            self.values["train.log_every"] = every
        if left.pop("profiler", None):
            self.values["train.profile"] = [1, 3]
        if duration := left.pop("max_time", None):
            is_old = str(given.get("_target_")).startswith("pytorch_lightning")
            timer = f"{'pytorch_lightning' if is_old else 'lightning.pytorch'}.callbacks.Timer"
            self.values["callbacks.max_time"] = {"_target_": timer, "duration": duration}
        if left.pop("deterministic", None):
            self.notices.append(
                "trainer.deterministic is passed over. For torch's deterministic kernels, call "
                "torch.use_deterministic_algorithms(True) in the module."
            )
        if others := [f"trainer.{key}" for key, value in left.items() if value]:
            raise Unsupported(
                f"the launcher cannot honour {some(others)}.\nSet that to null, or see "
                "docs/guides/lightning.md for what takes its place."
            )

    def _add_hardware(self, left: Node) -> None:
        if (accelerator := left.pop("accelerator", None) or "auto") not in _HARDWARE:
            raise Unsupported(
                f"trainer.accelerator={accelerator} is no hardware of the launcher's.\n"
                "Use cpu, gpu or hpu."
            )
        self.options["hardware"] = _HARDWARE[accelerator]
        devices = left.pop("devices", "auto")
        if isinstance(devices, str) and "," in devices:
            devices = [int(each) for each in devices.split(",") if each.strip()]
        if isinstance(devices, list) and devices != list(range(len(devices))):
            raise Refusal(
                f"trainer.devices={devices} names devices, and the launcher takes the first ones."
                f"\nChoose them with CUDA_VISIBLE_DEVICES, and use trainer.devices={len(devices)}."
            )
        count = len(devices) if isinstance(devices, list) else devices
        is_all = str(count) in ("auto", "-1")
        count = (1 if accelerator == "cpu" else None) if is_all else int(count)
        self.values |= {"hardware.devices": count, "hardware.nodes": left.pop("num_nodes", 1)}
        if (count, self.values["hardware.nodes"]) != (1, 1):
            self.notices.append(
                "a loader's batch is the global batch here, which the devices share. Unless the "
                "DataModule divides its size by trainer.world_size, multiply it by their number."
            )

    def _add_strategy(self, strategy: Any) -> None:
        name = str(class_of(strategy) or strategy).lower().removesuffix("strategy")
        if match := _DEEPSPEED.fullmatch(name):
            own = strategy if isinstance(strategy, dict) else {}
            self.options["strategy"] = "deepspeed"
            self.values["strategy.stage"] = int(match[1] or own.get("stage", 2))
            self.values["strategy.offload"] = bool(match[2] or own.get("offload_optimizer"))
        elif name.startswith("fsdp"):
            self.options["strategy"] = "fsdp"
        elif not name.startswith(("auto", "ddp", "single")):
            raise Unsupported(
                f"trainer.strategy={name} is none that the launcher knows.\nUse "
                "trainer.strategy=auto, and choose one of the launcher's with strategy=NAME."
            )

    def _add_length(self, left: Node) -> None:
        epochs, steps = left.pop("max_epochs", None), left.pop("max_steps", None)
        steps = None if steps == -1 else steps
        if batches := int(left.pop("fast_dev_run", None) or 0):
            stages = ("train", "val", "test", "predict")
            self.values |= {f"recipe.trainer.limit_{stage}_batches": batches for stage in stages}
            self.values["recipe.trainer.check_val_every_n_epoch"] = 1
            self.values["recipe.trainer.val_check_interval"] = None
            epochs, steps = 1, batches
        if steps and epochs in (None, -1):
            self.values["train.steps"] = steps
            return
        self.values["train.epochs"] = _MOST_EPOCHS if epochs in (None, -1) else epochs
        self.values["recipe.trainer.max_steps"] = steps

    def add_loggers(self, nodes: dict[str, Node]) -> None:
        """`nodes` has Lightning's loggers by their names in the project's config."""
        chosen: dict[str, Config] = {}
        for key, node in nodes.items():
            if (kind := class_of(node)) not in _LOGGERS:
                raise Unsupported(
                    f"logger.{key} is a {node['_target_']}, and the launcher has no such logger.\n"
                    "Use csv, tensorboard, wandb or mlflow, or see docs/guides/loggers.md."
                )
            name, keys = _LOGGERS[kind]
            chosen[name] = {ours: node[arg] for arg, ours in keys.items() if node.get(arg)}
            chosen[name] |= {"mode": "offline"} if node.get("offline") is True else {}
        chosen.pop("none", None)
        self.options["logger"] = logger_option(list(chosen))
        for name, values in chosen.items():
            prefix = f"logger.{name}" if len(chosen) > 1 else "logger"
            self.values |= {f"{prefix}.{key}": value for key, value in values.items()}
