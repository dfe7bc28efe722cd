"""The callbacks of Lightning's that become settings, since saving and averaging are the loop's.

They are taken out of the config, so a run stores plain keys, which a resume can change.
"""

import re
from collections.abc import Collection
from datetime import timedelta
from typing import Any

from launcher.base.errors import Unsupported
from launcher.records.settings import Config
from launcher.reports.table import as_typed

Node = dict[str, Any]
_OF_LIGHTNING = re.compile(r"(?:lightning\.pytorch|pytorch_lightning)\.(?:\w+\.)*(\w+)")
_DEFAULT_DECAY = 0.999  # of both Lightning and torch


def class_of(node: Any) -> str | None:
    """The name of the class of Lightning's own that a config node builds, if it builds one."""
    match = isinstance(node, dict) and _OF_LIGHTNING.fullmatch(str(node.get("_target_")))
    return match[1] if match else None


def translate_callbacks(config: Config, typed: Collection[str]) -> dict[str, str]:
    """Replace such callbacks in `config`. Returns, by name, a notice of what each has become.

    The keys that are `typed` on the command line stay as they are.
    """
    callbacks, values, notices = config.get("callbacks"), Config(), {}
    if not (isinstance(callbacks, dict) and any(map(class_of, callbacks.values()))):
        return {}
    # The checkpoints' metric comes first: an `EarlyStopping` on another one can still be run.
    for name in sorted(callbacks, key=lambda name: class_of(callbacks[name]) == "EarlyStopping"):
        key, node = f"callbacks.{name}", callbacks[name]
        match class_of(node):
            case "ModelCheckpoint":
                own = _of_checkpoint(key, node, values)
            case "EarlyStopping" if _is_patience(node, config, values, typed):
                own = _monitor(node) | {"train.patience": max(1, node.get("patience", 3))}
            case "EMAWeightAveraging" | "WeightAveraging":
                own = _of_averaging(key, node)
            case _:
                continue
        own = {setting: value for setting, value in own.items() if setting not in typed}
        values, callbacks[name] = values | own, None
        shown = " ".join(f"{setting}={as_typed(value)}" for setting, value in own.items())
        notices[name] = f"{key} becomes {shown or 'the usual checkpoints'}."
    for setting, value in values.items():
        section, _, name = setting.partition(".")
        config[section][name] = value
    return notices


def _monitor(node: Node) -> Config:
    return {
        "train.monitor": f"eval_{node['monitor']}",
        "train.monitor_mode": node.get("mode", "min"),
    }


def _is_of_training(metric: Any) -> bool:
    return not isinstance(metric, str) or metric.startswith("train") or metric in ("step", "epoch")


def _is_patience(node: Node, config: Config, values: Config, typed: Collection[str]) -> bool:
    """Whether `train.patience` does just what an `EarlyStopping` does. If not, that runs itself."""
    metric = str(node.get("monitor"))
    is_of_validation = "val" in metric.lower() or values.get("train.monitor") == f"eval_{metric}"
    if not is_of_validation or _is_of_training(metric) or "train.patience" in values:
        return False
    chosen = values | {f"train.{k}": v for k, v in config["train"].items() if f"train.{k}" in typed}
    trainer = config["recipe"].get("trainer") or {}
    has_limits = any(
        node.get(f"{kind}_threshold") is not None for kind in ("stopping", "divergence")
    )
    is_delayed = trainer.get("min_steps") or (trainer.get("min_epochs") or 0) > 1
    is_plain = not (node.get("min_delta") or node.get("check_on_train_epoch_end"))
    is_followed = all(chosen.get(key, value) == value for key, value in _monitor(node).items())
    return is_plain and is_followed and not (has_limits or is_delayed)


def _of_checkpoint(key: str, node: Node, earlier: Config) -> Config:
    count, steps = node.get("save_top_k", 1), node.get("every_n_train_steps")
    values: Config = {"checkpoint.every": steps} if steps else {}
    if interval := node.get("train_time_interval"):
        values["checkpoint.every_minutes"] = _minutes(key, interval)
    if count == -1:
        values["checkpoint.keep_every"] = steps or "epoch"
    if (metric := node.get("monitor")) is None or count == 0:
        return values
    if metric in ("step", "epoch", "global_step"):  # the usual way to keep the latest few
        return values | ({"checkpoint.keep": count} if count > 0 else {})
    if _is_of_training(metric):
        raise _refused(key, f"follows {metric}", "Follow a metric of the validation")
    if (node.get("every_n_epochs") or 1) > 1:
        fix = "Leave that out, and validate less often with check_val_every_n_epoch"
        raise _refused(key, "compares only some of the validations, by every_n_epochs", fix)
    if earlier.get("train.monitor", f"eval_{metric}") != f"eval_{metric}":
        fix = f"Keep one, with {key}=null. checkpoint.keep_every=epoch keeps every epoch's weights"
        raise _refused(key, f"follows {metric}, and another {earlier['train.monitor']}", fix)
    best = {"checkpoint.keep_best": count} if count > 1 else {}
    return values | _monitor(node) | best | {"checkpoint.export": "best"}


def _minutes(key: str, interval: Any) -> float:
    if not (isinstance(interval, dict) and interval.get("_target_") == "datetime.timedelta"):
        raise _refused(key, "has an unknown train_time_interval", "Use checkpoint.every_minutes")
    return timedelta(**{k: v for k, v in interval.items() if k != "_target_"}).total_seconds() / 60


def _of_averaging(key: str, node: Node) -> Config:
    given = node.get("avg_fn") or node.get("multi_avg_fn")
    function = node if class_of(node) == "EMAWeightAveraging" else given
    if not (isinstance(function, dict) and "ema" in str(function.get("_target_")).lower()):
        fix = "Use checkpoint.keep_every, and `export` the checkpoints' mean"
        raise _refused(key, "keeps an average that is not exponential", fix)
    if node.get("update_every_n_steps", 1) != 1 or node.get("update_starting_at_epoch") is not None:
        fix = "Use update_every_n_steps=1 and update_starting_at_step"
        raise _refused(key, "does not update its average after each step", fix)
    return {
        "train.ema": function.get("decay", _DEFAULT_DECAY),
        "train.ema_start": (node.get("update_starting_at_step") or 0) + 1,
        "train.ema_buffers": node.get("use_buffers", True),
        "train.ema_only": True,
    }


def _refused(key: str, found: str, fix: str) -> Unsupported:
    return Unsupported(f"{key} {found}, which the launcher cannot honour.\n{fix}.")
