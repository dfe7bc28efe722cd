"""What engines wrap: not the model, but the call of the recipe on it."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

from launcher.base.errors import Failure


class Objective(nn.Module):
    """The recipe gets its own module, and the batch is inside `call`, where no engine casts it."""

    def __init__(
        self, model: nn.Module, autocast: Callable[[], AbstractContextManager[Any]]
    ) -> None:
        super().__init__()
        self.model = model
        self._autocast = autocast

    def forward(self, call: Callable[[nn.Module], Any]) -> Any:
        with self._autocast():  # here, since DeepSpeed turns off an autocast around it
            return call(self.model)


def named_means(result: Any) -> dict[str, Tensor]:
    """What a recipe's `loss` returned, as scalars of which one is called "loss"."""
    means = dict(result) if isinstance(result, Mapping) else {"loss": result}
    if isinstance(result, Mapping) and "loss" not in means:
        raise Failure(f'the recipe\'s loss() gave {list(means)}: one of them must be "loss".')
    if means["loss"] is None:
        raise Failure(
            "the recipe's loss() gave None.\n"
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
                f"the recipe's loss() gave {got} for {name}.\n"
                "It must be a tensor of one number: the mean over the batch."
            )
        elif value.ndim:
            means[name] = value.reshape(())
    return means
