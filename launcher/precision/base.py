from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import nn

from launcher.precision.scaler import LossScaler
from launcher.runs.plan import Plan


class Precision:
    """The dtypes that a run computes in and keeps its weights in. The base class is fp32."""

    name = "32"
    compute_dtype = torch.float32
    weight_dtype = torch.float32  # of the weights that the optimizer steps
    scaler: LossScaler | None = None

    @property
    def narrowest_dtype(self) -> torch.dtype:
        """That of the inputs of its coarsest products."""
        return self.compute_dtype

    def check(self, plan: Plan) -> None:
        """Refuse what this precision cannot run, and add notices."""

    def init_context(self) -> AbstractContextManager[Any]:
        """Entered while the recipe builds its model."""
        return nullcontext()

    def convert_module(self, model: nn.Module, dtype: torch.dtype) -> None:
        """Make the model ready for a strategy whose working weights rest in `dtype`."""
        for parameter in model.parameters():
            if parameter.is_floating_point():
                parameter.data = parameter.data.to(dtype)

    def convert_blocks(
        self, model: nn.Module, blocks: Sequence[nn.Module], device: torch.device
    ) -> None:
        """Change how the recipe's blocks compute. Their modules and parameters must stay."""

    def forward_context(self, device_type: str) -> AbstractContextManager[Any]:
        """Entered around the recipe's `loss` and `predict`."""
        return nullcontext()
