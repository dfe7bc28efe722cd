"""`precision=16` and `precision=bf16`: automatic mixed precision."""

from contextlib import AbstractContextManager
from typing import Any, Literal

import torch
from torch import nn

from launcher.base.errors import Refusal
from launcher.base.notices import notice
from launcher.precision.base import Precision
from launcher.precision.casting import cast_inputs_of, normalise_in_fp32
from launcher.precision.scaler import LossScaler
from launcher.records.plan import Plan
from launcher.targets import Factory
from launcher.values import Count, Positive


class MixedPrecision(Precision):
    """Half-precision compute under autocast, on fp32 master weights.

    `cast_inputs` casts the model's fp32 inputs too. Under fp16, `scaler` builds the `LossScaler`,
    with `initial_scale` and `growth_interval` if they are given.
    """

    def __init__(
        self,
        dtype: Literal["float16", "bfloat16"],
        cast_inputs: bool = False,
        initial_scale: Positive | None = None,
        growth_interval: Count | None = None,
        scaler: Factory = LossScaler,
    ) -> None:
        self.name = "16" if dtype == "float16" else "bf16"
        self.compute_dtype = getattr(torch, dtype)
        self.cast_inputs = cast_inputs
        asked = {"initial_scale": initial_scale, "growth_interval": growth_interval}
        settings = {name: value for name, value in asked.items() if value is not None}
        self._scaler_keys = [*settings, *([] if scaler is LossScaler else ["scaler"])]
        if dtype == "float16":
            kind = getattr(scaler, "func", scaler)
            if not (isinstance(kind, type) and issubclass(kind, LossScaler)):
                raise Refusal(
                    "precision.scaler._target_ must be a subclass of launcher.precision.LossScaler."
                )
            self.scaler = scaler(**settings)

    def check(self, plan: Plan) -> None:
        if self.scaler is None:
            for key in self._scaler_keys:
                notice(f"precision.{key} does not apply to {plan.choice('precision')}.")

    def convert_module(self, model: nn.Module, dtype: torch.dtype) -> None:
        super().convert_module(model, dtype)
        normalise_in_fp32(model)
        if self.cast_inputs:
            cast_inputs_of(model, self.compute_dtype)

    def forward_context(self, device_type: str) -> AbstractContextManager[Any]:
        return torch.autocast(device_type, self.compute_dtype)
