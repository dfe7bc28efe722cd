"""Deal with a recipe's references to parameters that FSDP has replaced.

FSDP swaps each parameter for a sharded one, and that for a gathered one while its block runs. The
`FSDP` strategy forwards hooks on the original to the gathered one, and makes reading the original
an error.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from launcher.base.callers import users_line
from launcher.base.errors import Failure
from launcher.base.nested import flat_tensors
from launcher.distributed.torch_internals.autograd import accumulation_hooks, gradient_hooks
from launcher.distributed.torch_internals.dispatch import without_torch_function
from launcher.model.operations import reads_values


class StaleParameter(nn.Parameter):
    """A parameter that FSDP has replaced. Reading its values raises an error that says so."""

    name_in_model: str

    @classmethod
    def invalidate(cls, name: str, parameter: nn.Parameter) -> None:
        """Free a parameter's memory and give it this class. It keeps its shape, dtype and hooks."""
        parameter.data = parameter.new_empty(()).expand(parameter.shape)
        parameter.__class__ = cls
        vars(parameter)["name_in_model"] = name

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if reads_values(func):
            name = next(t.name_in_model for t in flat_tensors([args, kwargs]) if type(t) is cls)
            raise Failure(
                f"{name} is used{users_line()} through a reference from before FSDP replaced it, "
                "which no longer trains.\nLook the parameter up on its module each time, or use "
                "strategy=ddp."
            )
        with without_torch_function():
            return func(*args, **kwargs or {})


def has_hooks(tensors: Sequence[Tensor]) -> bool:
    return any(gradient_hooks(tensor) or accumulation_hooks(tensor) for tensor in tensors)


def forward_gradient_hooks(sources: Sequence[Tensor], gathered: Tensor) -> None:
    """Run the hooks of `sources`, later ones included, on the tensor that autograd sees."""

    def on_gradient(gradient: Tensor) -> Tensor:
        for hook in [hook for source in sources for hook in gradient_hooks(source)]:
            gradient = gradient if (result := hook(gradient)) is None else result
        return gradient

    def on_accumulation(parameter: Tensor) -> None:
        for hook in [hook for source in sources for hook in accumulation_hooks(source)]:
            hook(parameter)

    gathered.register_hook(on_gradient)
    gathered.register_post_accumulate_grad_hook(on_accumulation)


def substitution_error(name: str) -> Failure:
    return Failure(
        f"the block that holds {name} is called with another tensor in its place{users_line()}, as "
        "functional_call does, and FSDP would put its own back.\n"
        "Leave that block out of the recipe's blocks(), or use strategy=ddp."
    )
