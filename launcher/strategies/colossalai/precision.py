"""Translates the run's precision into the arguments of a ColossalAI Booster plugin."""

from typing import Any

import torch
from torch import Tensor

from launcher.strategies.engine import EnginePrecision

_NAMES = {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16"}


class ColossalAIPrecision(EnginePrecision):
    """Sets the engine's dtype, and leaves loss scaling and clipping to the launcher."""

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
