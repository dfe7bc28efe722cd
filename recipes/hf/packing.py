"""Tell transformers whether rows are packed, to spare it a device synchronisation."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor


def assuming_packing(is_packed: bool) -> AbstractContextManager[Any]:
    """Inside the block, a model builds its attention mask without a device synchronisation."""
    if torch.compiler.is_compiling():  # compiled code skips that check
        return nullcontext()
    from transformers import masking_utils

    answer = _example_numbers if is_packed else lambda positions: None
    return patch.object(masking_utils, "find_packed_sequence_indices", answer)


def _example_numbers(positions: Tensor) -> Tensor:
    """For each token, which example of its row it belongs to. Each one starts at position 0."""
    return (positions == 0).cumsum(-1)
