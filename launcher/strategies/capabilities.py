"""What a strategy declares that it can do, and the errors for a run that asks for more."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

import torch

from launcher.base.errors import Unsupported
from launcher.hardware import Hardware
from launcher.marks import PHASE, marked
from launcher.precision import Precision
from launcher.records.plan import Plan

Part = Literal["state", "gradients", "weights"]
Feature = Literal["fp32", "half weights", "compile", "phases", "fp8"]

ZERO_STAGES: tuple[tuple[Part, ...], ...] = (
    (),
    ("state",),
    ("state", "gradients"),
    ("state", "gradients", "weights"),
)
"""What each ZeRO stage shards, by its number. "state" is the optimizer's state."""


@dataclass(frozen=True)
class Capabilities:
    """The value of `Strategy.capabilities`. The defaults are those of a replicated model.

    The launcher's checks and the manual's support table read it. It must be the same in the command
    and on all ranks.
    """

    shards: tuple[Part, ...] = ()
    """What is sharded across ranks: any of the optimizer's "state", "gradients" and "weights"."""
    device_types: tuple[str, ...] | None = None
    """The torch device types that the strategy runs on. None stands for any."""
    keeps_memory_format: bool = False
    """Whether parameters may stay channels-last. If not, they are made contiguous before `wrap`."""
    lets_ranks_drift: bool = False
    """Whether ranks hold different weights on purpose, as in local SGD.

    If so, their weights are not compared, `train.ema` is refused, and a failure in mid-step saves
    no checkpoint.
    """
    cannot: Mapping[Feature, str] = field(default_factory=dict)
    """The features that it refuses, each with the reason and then a line that gives the fix.

    "half weights" stands for a precision such as bf16-true, and "phases" for a recipe with `@phase`
    methods.
    """
    splits_blocks: bool = False
    """Whether it implements `strategy.tensor_parallel`."""

    def check(self, plan: Plan, hardware: Hardware, precision: Precision) -> None:
        """Raise `Unsupported` if the run needs what the strategy lacks.

        It is called after `Strategy.check`, in the command and on each rank.
        """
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
        """The same for the recipe's class. It is called in the command only."""
        if "phases" in self.cannot and marked(recipe, PHASE):
            raise Unsupported(
                f"{plan.choice('strategy')} cannot run phases: {self.cannot['phases']}"
            )


def untraceable_hooks(instead: str) -> str:
    """The reason, for `Capabilities.cannot`, why an engine that gathers in hooks cannot compile."""
    return (
        "it fetches weights in hooks that torch.compile cannot trace.\n"
        f"Use train.compile=false, or {instead}."
    )
