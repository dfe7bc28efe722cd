"""Translates the run's precision into FSDP2's `MixedPrecisionPolicy`."""

from typing import Any, Literal

import torch
from torch import Tensor

from launcher.base.errors import Unsupported
from launcher.base.notices import notice
from launcher.precision import Precision
from launcher.records.plan import Plan
from launcher.strategies.engine import EnginePrecision

DType = Literal["float32", "float16", "bfloat16"]


class FSDPPrecision(EnginePrecision):
    """The dtypes of FSDP's gathered weights, gradient reduction and buffers.

    By default, weights are gathered in the compute dtype, gradients are reduced in fp32, and
    buffers keep their own dtypes.
    """

    def __init__(
        self,
        precision: Precision,
        param_dtype: DType | None = None,
        reduce_dtype: DType = "float32",
        buffer_dtype: DType | None = None,
    ) -> None:
        super().__init__(precision)
        self.param_dtype = getattr(torch, param_dtype) if param_dtype else precision.compute_dtype
        self.reduce_dtype = getattr(torch, reduce_dtype)
        self.buffer_dtype = getattr(torch, buffer_dtype) if buffer_dtype else None

    def check(self, plan: Plan) -> None:
        key = "strategy.precision_plugin"
        for name in ("param_dtype", "buffer_dtype"):
            if getattr(self, name) not in (None, torch.float32, self.precision.compute_dtype):
                raise Unsupported(
                    f"{key}.{name} is {getattr(self, name)}, but {plan.choice('precision')} "
                    f"computes in {self.precision.compute_dtype}.\n"
                    f"Choose the dtype with precision=, and use {key}.{name}=null."
                )
        for name in ("reduce_dtype", "buffer_dtype"):
            if getattr(self, name) not in (None, torch.float32):
                notice(f"{key}.{name} rounds values that other strategies keep in fp32.")

    def policy(self) -> Any:
        from torch.distributed.fsdp import MixedPrecisionPolicy

        return MixedPrecisionPolicy(self.param_dtype, self.reduce_dtype, cast_forward_inputs=False)

    def convert_buffer(self, buffer: Tensor) -> Tensor:
        cast = self.buffer_dtype and buffer.is_floating_point()
        return buffer.to(self.buffer_dtype) if cast else buffer
