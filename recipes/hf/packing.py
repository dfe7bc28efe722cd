"""Tell transformers whether rows hold several examples, which it would ask the device."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor


def assuming_packing(is_packed: bool) -> AbstractContextManager[Any]:
    """Meanwhile, a model builds its attention mask without making the host wait."""
    if torch.compiler.is_compiling():  # compiled code does not ask
        return nullcontext()
    from transformers import masking_utils

    answer = _example_numbers if is_packed else lambda positions: None
    return patch.object(masking_utils, "find_packed_sequence_indices", answer)


def _example_numbers(positions: Tensor) -> Tensor:
    """For each token, which example of its row it belongs to. Each one starts at position 0."""
    return (positions == 0).cumsum(-1)
