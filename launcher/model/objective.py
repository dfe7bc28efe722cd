"""The module that engines wrap in place of the model, and the validation of a loss's result."""

from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

from launcher.base.errors import Failure
from launcher.means import Mean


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


class NamedMeans(dict[str, Tensor]):
    """What a loss has returned, as scalar tensors. `counts` has that of each `Mean` among them."""

    def __init__(self) -> None:
        self.counts: dict[str, Tensor] = {}


def named_means(result: Any, counted: Collection[str] = (), method: str = "loss") -> NamedMeans:
    """Validate what a loss method returned, and convert it to a dictionary of scalar tensors.

    It must include "loss", or else the terms in `counted`, for which the recipe's `weight` gave
    counts.
    """
    given = dict(result) if isinstance(result, Mapping) else {"loss": result}
    # A phase need not use every count.
    is_enough = any if method != "loss" else all
    if not is_enough(name in given for name in counted or ["loss"]):
        wanted = f"weight() counts {list(counted)}" if counted else 'one of them must be "loss"'
        raise Failure(f"the recipe's {method}() gave {list(given)}: {wanted}.")
    if given.get("loss", 0) is None:
        raise Failure(
            f"the recipe's {method}() gave None.\n"
            "To leave a batch out, have the recipe's weight() give 0 for it."
        )
    means = NamedMeans()
    for name, value in given.items():
        if isinstance(value, Mean):
            if name == "loss" or name in counted:
                raise Failure(
                    f"the recipe's {method}() gave a Mean for {name}, and a Mean is not trained "
                    "on.\nGive a tensor, and count its items in the recipe's weight()."
                )
            means.counts[name] = _scalar(value.count, f"the count of {name}", method).detach()
            value = value.value
        means[name] = _scalar(value, name, method)
    return means


def _scalar(value: Any, name: str, method: str) -> Tensor:
    if isinstance(value, int | float) and name != "loss":
        return torch.tensor(float(value))
    if not isinstance(value, Tensor) or value.numel() != 1:
        got = f"shape {list(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
        raise Failure(
            f"the recipe's {method}() gave {got} for {name}.\n"
            "It must be a tensor of one number: the mean over the batch."
        )
    return value.reshape(()) if value.ndim else value
