"""The module that engines wrap in place of the model, and the validation of a loss's result."""

from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

from launcher.base.errors import Failure


class Objective(nn.Module):
    """An `nn.Module` whose forward pass calls a recipe's method, such as `loss`, on the model.

    Strategies wrap it, and `ModelRunner` calls it. The recipe thus gets its own module and never an
    engine's wrapper, and the batch is hidden inside `call`, where no engine can cast it.
    """

    def __init__(
        self, model: nn.Module, autocast: Callable[[], AbstractContextManager[Any]]
    ) -> None:
        super().__init__()
        self.model = model
        self._autocast = autocast

    def forward(self, call: Callable[[nn.Module], Any]) -> Any:
        with self._autocast():  # here, since DeepSpeed turns off an autocast around it
            return call(self.model)


def named_means(
    result: Any, counted: Collection[str] = (), method: str = "loss"
) -> dict[str, Tensor]:
    """Validate what a loss method returned, and convert it to a dictionary of scalar tensors.

    It must include "loss", or else the terms in `counted`, for which the recipe's `weight` gave
    counts.
    """
    means = dict(result) if isinstance(result, Mapping) else {"loss": result}
    # A phase need not use every count.
    is_enough = any if method != "loss" else all
    if not is_enough(name in means for name in counted or ["loss"]):
        wanted = f"weight() counts {list(counted)}" if counted else 'one of them must be "loss"'
        raise Failure(f"the recipe's {method}() gave {list(means)}: {wanted}.")
    if means.get("loss", 0) is None:
        raise Failure(
            f"the recipe's {method}() gave None.\n"
            "To leave a batch out, have the recipe's weight() give 0 for it."
        )
    for name, value in means.items():
        if isinstance(value, int | float) and name != "loss":
            means[name] = torch.tensor(float(value))
        elif not isinstance(value, Tensor) or value.numel() != 1:
            got = (
                f"shape {list(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
            )
            raise Failure(
                f"the recipe's {method}() gave {got} for {name}.\n"
                "It must be a tensor of one number: the mean over the batch."
            )
        elif value.ndim:
            means[name] = value.reshape(())
    return means
