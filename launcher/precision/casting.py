"""The casts that `MixedPrecision` adds to a model: of its inputs, and around its norm layers."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from launcher.base.nested import map_tensors

_HALF = (torch.float16, torch.bfloat16)
# Libraries define their own, such as LlamaRMSNorm, so the name is all that they have in common.
_NORM_CLASS = re.compile(r"Norm(\dd)?$")


def cast_inputs_of(model: nn.Module, dtype: torch.dtype) -> None:
    """Cast fp32 tensors as they enter the model. The caller's batch is not changed."""

    def cast(tensor: Tensor) -> Tensor:
        return tensor.to(dtype) if tensor.dtype == torch.float32 else tensor

    def hook(module: nn.Module, args: Any, kwargs: Any) -> Any:
        return map_tensors(cast, (args, kwargs))

    model.register_forward_pre_hook(hook, with_kwargs=True)


def is_normalisation(module: nn.Module) -> bool:
    is_leaf = next(module.children(), None) is None
    return is_leaf and any(_NORM_CLASS.search(kind.__name__) for kind in type(module).__mro__)


def normalise_in_fp32(model: nn.Module) -> None:
    """Run each normalisation layer in fp32.

    Autocast does not do that for BatchNorm, nor for any layer whose working weights an engine
    keeps in half precision.
    """
    for module in filter(is_normalisation, model.modules()):
        names = [name for name, _ in module.named_parameters(recurse=False)]
        module.forward = partial(_forward_in_fp32, module, module.forward, names)


def _forward_in_fp32(
    module: nn.Module, forward: Callable[..., Any], names: list[str], *args: Any, **kwargs: Any
) -> Any:
    dtype = args[0].dtype if args and isinstance(args[0], Tensor) else torch.float32
    args = tuple(a.float() if isinstance(a, Tensor) and a.dtype in _HALF else a for a in args)
    half_names = [name for name in names if getattr(module, name).dtype in _HALF]
    # An instance attribute hides the parameter without touching `_parameters`, which engines own.
    for name in half_names:
        module.__dict__[name] = getattr(module, name).float()
    try:
        output = forward(*args, **kwargs)
    finally:
        for name in half_names:
            del module.__dict__[name]
    return output.to(dtype) if dtype in _HALF and isinstance(output, Tensor) else output
