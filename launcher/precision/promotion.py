"""Type promotion for half-precision weights that meet fp32 tensors outside autocast.

Under autocast alone the weights are fp32, so spectral normalisation, or a router that turns
autocast off, works in plain PyTorch. An engine that keeps them in half precision would break it, so
the `Inspector` runs such passes under `Promotion`.
"""

import re
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from launcher.base.nested import flat_tensors

MIXED_DTYPES = re.compile(r"(?is)(?=.*(half|bfloat16))(?=.*\bfloat(tensor|32)?\b)")
"""Matches torch's various error messages for a mixture of half precision and fp32."""

_HALF = (torch.float16, torch.bfloat16)


class Promotion(TorchFunctionMode):
    """Retries in fp32 an operation that has raised on a mixture of half precision and fp32.

    Intercepting every call is slow, so after the first passes it stays on only if it was needed.
    """

    def __init__(self) -> None:
        super().__init__()
        self.is_needed = False

    def if_needed(self) -> AbstractContextManager[Any]:
        return self if self.is_needed else nullcontext()

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        try:
            return func(*args, **kwargs)
        except RuntimeError as error:
            dtypes = {tensor.dtype for tensor in flat_tensors([args, kwargs])}
            is_mixed = torch.float32 in dtypes and not dtypes.isdisjoint(_HALF)
            is_in_place = re.search(r"[^_]_$|^__(i|setitem)", getattr(func, "__name__", ""))
            if is_in_place or not (is_mixed and MIXED_DTYPES.match(str(error))):
                raise
        self.is_needed = True
        upcast = {key: value if key == "out" else _upcast(value) for key, value in kwargs.items()}
        return func(*map(_upcast, args), **upcast)


def _upcast(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_upcast, value))
    return value.float() if isinstance(value, Tensor) and value.dtype in _HALF else value
