"""The typed schema of the config. Its defaults are in conf/config.yaml."""

from dataclasses import dataclass
from typing import Any

from launcher.values import Count, Natural, NonNegative, Positive


@dataclass(frozen=True)
class TrainSettings:
    steps: Count | None
    epochs: Count | None
    batch_size: Count
    micro_batch_size: Count | None
    shuffle: bool
    clip_norm: Positive | None
    clip_value: Positive | None
    max_skipped: Count
    log_every: Count
    eval_every: Count | None
    workers: Natural
    compile: bool
    activation_checkpointing: bool
    timeout: Positive | None

    def largest_micro_batch(self, ranks: int) -> int:
        share = -(-self.batch_size // ranks)
        return min(share, self.micro_batch_size or share)

    def micro_batches(self, ranks: int) -> int:
        """How many a rank runs in a full step, at most."""
        return -(-self.batch_size // (self.largest_micro_batch(ranks) * ranks))


@dataclass(frozen=True)
class CheckpointSettings:
    every: Count | None
    every_minutes: Positive | None
    keep: Count
    keep_best: bool
    load: str | None
    init_from: str | None


SECTIONS = {"train": TrainSettings, "checkpoint": CheckpointSettings}
SCALARS: dict[str, Any] = {"seed": Natural, "dry_run": bool, "skip_unsupported": bool}

# The keys that every option of a group has. Null leaves the choice to the plugin, and a plugin
# whose constructor lacks one never sees it.
SHARED_KEYS: dict[str, dict[str, Any]] = {
    "recipe": {},
    "precision": {
        "initial_scale": Positive,
        "growth_interval": Count,
        "scaler": Any,
        "cast_inputs": bool,
        "half_init": bool,
    },
    "strategy": {"stage": Natural, "offload": bool, "config": str | dict[str, Any]},
    "hardware": {"devices": Count, "nodes": Count, "threads": Count, "tf32": bool},
    "cluster": dict.fromkeys(
        (
            *("wait", "parallel", "time", "partition", "account", "qos", "constraint"),
            *("reservation", "exclude", "nodelist", "exclusive", "job_name", "comment"),
            *("mail_type", "mail_user", "mem", "mem_per_cpu", "mem_per_gpu", "cpus_per_task"),
            *("gpu_type", "array_throttle", "signal_seconds", "max_requeues"),
            *("setup", "srun_args", "container", "python", "extra"),
        ),
        Any,
    ),
    "optimizer": {"lr": NonNegative, "elementwise": bool},
    "scheduler": {"warmup_steps": Natural},
    "logger": {},
}
TOP_LEVEL = (*SCALARS, *SECTIONS, *SHARED_KEYS)
