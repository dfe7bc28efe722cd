"""Workarounds for modules that engines would break. `EngineStrategy.setup` applies them."""

import warnings

import torch
from torch import Tensor, nn

from launcher.distributed.torch_internals.modules import convert_own_state


def move_unregistered_state(model: nn.Module, device: torch.device) -> None:
    """Move the tensors that a module would move in `Module.to`, such as a torchmetrics metric's.

    Engines move parameters and buffers one by one, without `Module.to`, and so leave those behind.
    """

    def move(tensor: Tensor) -> Tensor:
        return tensor if isinstance(tensor, nn.Parameter) else tensor.to(device)

    for module in model.modules() if device.type != "cpu" else ():
        convert_own_state(module, move)


def keep_recurrent_weights_in_place(model: nn.Module) -> None:
    """On a GPU, `flatten_parameters` moves an RNN's weights into a buffer of cuDNN's.

    A sharding engine would go on updating the old memory, while the model reads the new. Without
    that call, cuDNN copies the weights for each pass, and warns of the cost.
    """
    for module in model.modules():
        if isinstance(module, nn.RNNBase):
            vars(module)["flatten_parameters"] = _do_nothing
            warnings.filterwarnings("ignore", "RNN module weights are not part of single")


def _do_nothing() -> None:
    pass
