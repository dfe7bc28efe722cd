"""Turn dropout off, so that `verify` can compare runs that split their batches differently."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

from torch import Tensor, nn
from torch.nn import functional

_DROPOUTS = (
    *("dropout", "dropout1d", "dropout2d", "dropout3d"),
    *("alpha_dropout", "feature_alpha_dropout"),
)
_ATTENTION = functional.scaled_dot_product_attention


def turn_dropout_off(model: nn.Module) -> None:
    """Patch `torch.nn.functional` for the rest of the process: many models call it directly."""
    for name in _DROPOUTS:
        setattr(functional, name, _unchanged)
    setattr(functional, "scaled_dot_product_attention", attention_without_dropout)  # noqa: B010
    for module in model.modules():
        if isinstance(module, nn.RNNBase):
            module.dropout = 0.0


@contextmanager
def without_dropout() -> Iterator[None]:
    """Turn the dropout of `torch.nn.functional`, and so of torch's modules, off for a while."""
    replacements: dict[str, Any] = dict.fromkeys(_DROPOUTS, _unchanged)
    with patch.multiple(
        functional, **replacements, scaled_dot_product_attention=attention_without_dropout
    ):
        yield


def _unchanged(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return input


def attention_without_dropout(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    return _ATTENTION(query, key, value, attn_mask, 0.0, *args, **kwargs)
