from typing import Any

import torch
from torch import Tensor

from launcher.base.errors import Unsupported
from launcher.runs.plan import Plan
from launcher.strategies.engine import EnginePrecision

_NAMES = {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16"}


class ColossalAIPrecision(EnginePrecision):
    def check(self, plan: Plan) -> None:
        if self.precision.weight_dtype != torch.float32:
            raise Unsupported(
                f"{plan.choice('strategy')} cannot run {plan.choice('precision')}: it always keeps "
                "fp32 master weights.\nUse precision=16 or precision=bf16, or strategy=fsdp."
            )

    def plugin_arguments(self) -> dict[str, Any]:
        """The engine's scale is pinned to 1 and its clipping is off.

        Its own scaler halves the gradient on each step where the scale grows.
        """
        return {
            "precision": _NAMES[self.precision.compute_dtype],
            "initial_scale": 1,
            "min_scale": 1,
            "max_scale": 1,
            "max_norm": 0.0,
        }

    def backward(self, booster: Any, loss: Tensor, optimizer: Any) -> None:
        booster.backward(loss, optimizer)
