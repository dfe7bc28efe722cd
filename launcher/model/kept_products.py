"""Selective activation checkpointing: keep a block's matrix products, and recompute the rest.

torch's own fails on a product that is later changed in place, as by `ReLU(inplace=True)`, and
keeping an attention with dropout would give the dropout after it other random numbers. Here both
are simply recomputed. Compiled code has neither problem, and uses torch's.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import create_selective_checkpoint_contexts

from launcher.base.nested import flat_tensors, map_tensors
from launcher.distributed.torch_internals.dispatch import (
    TorchDispatchMode,
    argument_of,
    written_arguments,
)
from launcher.distributed.torch_internals.tensors import local_part, shares_storage, storage_id

# Batched products are left out: in attention they give the scores, which are the largest tensors.
_PRODUCTS = ("mm", "addmm", "_scaled_mm", "convolution")
_ATTENTION = (
    "flash_attention",
    "flash_attention_for_cpu",
    "efficient_attention",
    "cudnn_attention",
)
_KEPT = [
    getattr(torch.ops.aten, name).default
    for name in (*_PRODUCTS, *(f"_scaled_dot_product_{kernel}" for kernel in _ATTENTION))
]


def compiled_contexts() -> Any:
    """The `context_fn` of torch's `checkpoint`."""
    return create_selective_checkpoint_contexts(_KEPT)


@dataclass
class _Product:
    """One call of the forward pass. Its result is None if it may have been written to."""

    call: tuple[Any, ...]
    result: Any
    storages: set[int]


class KeptProducts:
    """The products of one forward pass of a block, for its recomputation."""

    def __init__(self) -> None:
        self._products: deque[_Product] = deque()

    @contextmanager
    def recording(self) -> Iterator[None]:
        """A product that leaves the block is not kept, since anyone may write to it afterwards."""
        with _Recording(self._products):
            yield
        for product in self._products:
            if any(map(shares_storage, flat_tensors(product.result))):
                product.result = None

    def replaying(self) -> AbstractContextManager[Any]:
        """Each product is given once and then freed. A second recomputation computes them all."""
        products, self._products = self._products, deque()
        return _Replaying(products)


class _Recording(TorchDispatchMode):
    def __init__(self, products: deque[_Product]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._products = products

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs := kwargs or {}))
        if call := _call_to_keep(func, args, kwargs):
            kept = map_tensors(Tensor.detach, result)
            self._products.append(_Product(call, kept, _storages(result)))
        elif written := _storages(written_arguments(func, args, kwargs)):
            for product in self._products:
                if product.storages & written:
                    product.result = None
        return result


class _Replaying(TorchDispatchMode):
    def __init__(self, products: deque[_Product]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._products = products

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if self._products and (call := _call_to_keep(func, args, kwargs)):
            product = self._products.popleft()
            if product.call != call:  # the block has taken another path, so nothing more is known
                self._products.clear()
            elif product.result is not None:
                return product.result
        return func(*args, **kwargs)


def _call_to_keep(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    """What identifies a call whose result is kept. It is empty for any other."""
    if func not in _KEPT or argument_of(func, "dropout_p", args, kwargs):
        return ()
    return func, *((tensor.shape, tensor.dtype) for tensor in flat_tensors(list(args)))


def _storages(value: Any) -> set[int]:
    return {storage_id(local_part(tensor)) for tensor in flat_tensors(value)}
