"""`Precision`, the base class of everything that can be chosen with `precision=`."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import nn

from launcher.precision.scaler import LossScaler
from launcher.records.plan import Plan


class Precision:
    """The dtypes that a run computes in and keeps its weights in. The base class is fp32.

    The command builds one and calls `check`. Each rank builds its own, and calls `check`,
    `init_context`, `convert_module` and `convert_blocks` in that order, before the strategy wraps
    the model. A subclass sets the attributes on its class or in its constructor.
    """

    name = "32"
    """The precision's name in messages."""
    compute_dtype = torch.float32
    """The dtype of activations and matrix products. Engines gather or copy weights in it."""
    weight_dtype = torch.float32
    """The dtype of the master weights, which the optimizer steps."""
    scaler: LossScaler | None = None
    """The loss scaler, or None for a scale of 1. Each further phase of a recipe gets a copy."""

    @property
    def narrowest_dtype(self) -> torch.dtype:
        """The least precise dtype that any matrix product reads. Checks take tolerances from it.

        Override it if that is below `compute_dtype`, as with fp8.
        """
        return self.compute_dtype

    def check(self, plan: Plan) -> None:
        """Raise `Unsupported` for a plan that this precision cannot run, or give a `notice`.

        It is called in the command and on each rank, and must not use a device.
        """

    def init_context(self) -> AbstractContextManager[Any]:
        """A context that each rank enters while the recipe builds its model."""
        return nullcontext()

    def convert_module(self, model: nn.Module, dtype: torch.dtype) -> None:
        """Cast the parameters in place to `dtype`, the strategy's `working_dtype`.

        Each rank calls it once, with the model still on the host. An override may add hooks or
        casts, and must call this one.
        """
        for parameter in model.parameters():
            if parameter.is_floating_point():
                parameter.data = parameter.data.to(dtype)

    def convert_blocks(
        self, model: nn.Module, blocks: Sequence[nn.Module], device: torch.device
    ) -> None:
        """Change how the recipe's blocks compute, such as by giving their layers fp8 kernels.

        Each rank calls it once, with the device that it will train on. An override must keep the
        module and parameter objects, since hooks and names refer to them.
        """

    def forward_context(self, device_type: str) -> AbstractContextManager[Any]:
        """The autocast context, which each rank enters around the recipe's `loss` and `predict`."""
        return nullcontext()
