"""Keep autograd from holding on to the weights that ZeRO-3 has released.

The engine releases a weight by giving the parameter an empty tensor. But `linear` has saved a
transposed view of it for the backward pass, so every matrix would stay whole until then. The
engine's own fix replaces `linear` for the whole process, and covers nothing else.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn

from launcher.base.nested import flat_tensors
from launcher.distributed.torch_internals.autograd import next_node_number, saved_since


class SavedViews:
    """After a module's call, replaces each view of its weights that autograd has saved.

    Only the view's layout is kept. The backward pass rebuilds the view from the weight, once that
    is gathered again.
    """

    def __init__(self, model: nn.Module, gather: Callable[[nn.Module, Tensor], None]) -> None:
        """`gather` makes sure, in the backward pass, that a module's weight is whole."""
        self._gather = gather
        self._first_node: dict[nn.Module, int] = {}
        for module in model.modules():
            if any(map(_is_released_after_use, module.parameters(recurse=False))):
                module.register_forward_pre_hook(self._before_call)
                module.register_forward_hook(self._after_call, prepend=True)  # before the release

    def _before_call(self, module: nn.Module, args: Any) -> None:
        self._first_node[module] = next_node_number()

    def _after_call(self, module: Any, args: Any, output: Any) -> None:
        # It may use a child's weight without calling the child, as nn.MultiheadAttention does.
        external = (parameter for _, parameter in module.ds_external_parameters())
        weights = [*filter(_is_released_after_use, (*module.parameters(recurse=False), *external))]
        for saved in saved_since(self._first_node[module], flat_tensors(output)):
            for weight in weights:
                if _is_view_of(weight, saved.data):
                    unpack = partial(self._view, module, weight)
                    saved.register_hooks(partial(_layout_in, weight), unpack)
                    break

    def _view(self, module: nn.Module, weight: Tensor, layout: tuple[Any, Any, int]) -> Tensor:
        self._gather(module, weight)
        shape, strides, offset = layout
        return weight.detach().as_strided(shape, strides, int(weight.storage_offset()) + offset)


def _is_released_after_use(parameter: Any) -> bool:
    return not parameter.ds_persist


def _is_view_of(weight: Tensor, tensor: Tensor) -> bool:
    """Weights that were gathered together may share a storage, so this goes by the address."""
    if type(tensor) is not Tensor or tensor.layout != weight.layout or tensor.dtype != weight.dtype:
        return False
    return 0 <= tensor.data_ptr() - weight.data_ptr() < weight.nbytes


def _layout_in(weight: Tensor, view: Tensor) -> tuple[Any, Any, int]:
    return view.shape, view.stride(), int(view.storage_offset() - weight.storage_offset())
