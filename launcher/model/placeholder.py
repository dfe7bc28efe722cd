"""What stands in a model for a parameter whose values are not on this rank."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from launcher.base.errors import Failure
from launcher.distributed.torch_internals.dispatch import without_torch_function
from launcher.model.operations import read_tensors


class Placeholder(nn.Parameter):
    """Has a parameter's shape and dtype, and stops the run if its values are read."""

    path: str  # the parameter's name, as the user would write it

    def complaint(self) -> str:
        """The error message: the cause, and on a second line the fix."""
        raise NotImplementedError

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        for tensor in read_tensors(func, args, kwargs or {}):
            if isinstance(tensor, Placeholder):
                raise Failure(tensor.complaint())
        with without_torch_function():
            return func(*args, **kwargs or {})
