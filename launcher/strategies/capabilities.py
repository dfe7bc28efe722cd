"""What a strategy declares that it can do, and the refusals that follow from it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

import torch

from launcher.base.errors import Unsupported
from launcher.hardware import Hardware
from launcher.marks import PHASE, marked
from launcher.precision import Precision
from launcher.runs.plan import Plan

Part = Literal["state", "gradients", "weights"]
Feature = Literal["fp32", "half weights", "compile", "phases", "fp8"]

ZERO_STAGES: tuple[tuple[Part, ...], ...] = (
    (),
    ("state",),
    ("state", "gradients"),
    ("state", "gradients", "weights"),
)


@dataclass(frozen=True)
class Capabilities:
    """What a strategy does and cannot do. The checks and the manual's support table read it."""

    shards: tuple[Part, ...] = ()  # what it divides between the ranks
    device_types: tuple[str, ...] | None = None  # None stands for any
    keeps_memory_format: bool = False  # whether a parameter may be channels-last
    lets_ranks_drift: bool = False  # whether ranks hold different weights on purpose
    cannot: Mapping[Feature, str] = field(default_factory=dict)  # why not, then a line with the fix
    splits_blocks: bool = False  # whether it takes strategy.tensor_parallel

    def check(self, plan: Plan, hardware: Hardware, precision: Precision) -> None:
        strategy = plan.choice("strategy")
        requested: dict[Feature, str | bool] = {
            "fp32": precision.compute_dtype == torch.float32 and plan.choice("precision"),
            "half weights": precision.weight_dtype != torch.float32 and plan.choice("precision"),
            "compile": plan.train.compile and "train.compile=true",
            "fp8": precision.narrowest_dtype.itemsize == 1 and plan.choice("precision"),
        }
        if (tp_size := plan.settings.strategy.tensor_parallel or 1) > 1 and not self.splits_blocks:
            raise Unsupported(
                f"{strategy} cannot run strategy.tensor_parallel={tp_size}.\nUse strategy=fsdp."
            )
        for feature, explanation in self.cannot.items():
            if requested.get(feature):
                raise Unsupported(f"{strategy} cannot run {requested[feature]}: {explanation}")
        if self.device_types and hardware.device_type not in self.device_types:
            raise Unsupported(
                f"{strategy} runs on {' and '.join(self.device_types)}, not on {hardware.name}.\n"
                "Use strategy=ddp, or strategy=hpu_parallel on a Gaudi."
            )

    def check_recipe(self, plan: Plan, recipe: type) -> None:
        if "phases" in self.cannot and marked(recipe, PHASE):
            raise Unsupported(
                f"{plan.choice('strategy')} cannot run phases: {self.cannot['phases']}"
            )


def untraceable_hooks(instead: str) -> str:
    """Why an engine that fetches weights in hooks cannot be compiled."""
    return (
        "it fetches weights in hooks that torch.compile cannot trace.\n"
        f"Use train.compile=false, or {instead}."
    )
