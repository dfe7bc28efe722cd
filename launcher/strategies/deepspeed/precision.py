"""Translates the run's precision into DeepSpeed's `fp16` and `bf16` config blocks."""

from typing import Any

import torch
from torch import Tensor

from launcher.strategies.engine import EnginePrecision


class DeepSpeedPrecision(EnginePrecision):
    """Chooses the engine's dtypes. ZeRO keeps half-precision working weights and fp32 masters.

    At stage 0 the engine's own half modes are wrong (fp16 updates are far too small, and Adam
    starts at step 1 under bf16), so there it only reduces gradients, and autocast does the rest.
    """

    def config(self, stage: int) -> dict[str, Any]:
        dtype = self.precision.compute_dtype if stage else torch.float32
        return {
            "fp16": {"enabled": dtype == torch.float16, "loss_scale": 1},  # the launcher scales
            "bf16": {"enabled": dtype == torch.bfloat16},
        }

    def working_dtype(self, stage: int) -> torch.dtype:
        return self.precision.compute_dtype if stage else self.precision.weight_dtype

    def master_dtype(self, stage: int) -> torch.dtype:
        return torch.float32 if stage else self.precision.weight_dtype

    def backward(self, engine: Any, loss: Tensor) -> None:
        engine.backward(loss, scale_wrt_gas=False)  # the loss already has its share of the batch

    def step(self, engine: Any) -> None:
        engine.step()
