"""`precision=16-true` and `precision=bf16-true`: half precision without fp32 master weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from launcher.precision.mixed import MixedPrecision


class HalfPrecision(MixedPrecision):
    """Keeps the weights themselves in half precision. `half_init` casts each as it is created.

    Autocast stays on, because fp32 buffers and targets still meet half-precision activations.
    """

    def __init__(
        self,
        dtype: Literal["float16", "bfloat16"],
        cast_inputs: bool = True,
        half_init: bool = False,
        **scaling: Any,
    ) -> None:
        super().__init__(dtype, cast_inputs, **scaling)
        self.name += "-true"
        self.weight_dtype = self.compute_dtype
        self.half_init = half_init

    @contextmanager
    def init_context(self) -> Iterator[None]:
        # Changing torch's default dtype would be simpler, and would round the buffers too.
        def cast(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
            if self.half_init and parameter.dtype == torch.float32:
                parameter.data = parameter.data.to(self.weight_dtype)

        with register_module_parameter_registration_hook(cast):
            yield
