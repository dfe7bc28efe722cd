"""Tell the settings that decide the training from those that decide only how it is executed."""

from collections.abc import Mapping
from typing import Any

_EXECUTION = frozenset(
    {
        *("precision", "strategy", "hardware", "cluster", "logger", "hydra"),
        *("dry_run", "debug", "skip_unsupported"),
        *("train.micro_batch_size", "train.workers", "train.compile"),
        *("train.activation_checkpointing", "train.log_every", "train.profile"),
        *("train.log_norms", "train.gather_for_rollout", "checkpoint.keep_every"),
        *("train.timeout", "train.max_skipped", "train.allow_split_dependence"),
        *("checkpoint.every", "checkpoint.every_minutes", "checkpoint.keep"),
        *("checkpoint.keep_best", "checkpoint.check_data", "checkpoint.background"),
    }
)
# The contract's exceptions: these change the arithmetic on purpose.
_APPROXIMATIONS = ("strategy.comm_", "strategy.model_averaging_period")
SPLIT_KEYS = ("train.micro_batch_size", "hardware.devices", "hardware.nodes")


def decides_training(key: str, *runs: Mapping[str, Any]) -> bool:
    """Whether a dotted key, or a group's name, can change a result by more than rounding.

    `runs` are the settings of the runs in question. A key that is not known here counts.
    """
    if key.startswith(_APPROXIMATIONS) or (key in SPLIT_KEYS and any(map(_depends_on_split, runs))):
        return True
    return key not in _EXECUTION and key.partition(".")[0] not in _EXECUTION


def _depends_on_split(settings: Mapping[str, Any]) -> bool:
    is_allowed = settings.get("train.allow_split_dependence") is True
    return is_allowed or settings.get("train.sync_batch_norm") is False
