"""Encode nested state dicts as JSON plus a table of tensors, so that nothing is pickled.

Checkpoints store the state of optimizers, recipes and callbacks this way. The JSON form of a value
is called its tree.
"""

import math
from collections import deque
from collections.abc import Callable
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor

from launcher.base.errors import Failure
from launcher.base.secrets import redact, reveal

_SEQUENCES = {"list": list, "tuple": tuple, "set": set}


class TensorTable(dict[str, Tensor]):
    """The tensors that `encode` has taken out of its values, keyed by a prefix and a counter."""

    def __init__(self, prefix: str = "") -> None:
        self.prefix = prefix

    def add(self, tensor: Tensor) -> str:
        self[key := f"{self.prefix}{len(self)}"] = tensor
        return key


def branches(tree: Any) -> dict[str, Any]:
    """Split the tree of a dictionary with string keys into one tree for each key."""
    return dict(tree["dict"])


def from_branches(trees: dict[str, Any]) -> Any:
    """The inverse of `branches`."""
    return {"dict": [list(pair) for pair in trees.items()]}


def encode(value: Any, path: str, tensors: TensorTable) -> Any:
    """Return `value` as JSON, and add its tensors to `tensors`. `path` is used in errors."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": repr(value)}
    if isinstance(value, str) and (public := redact(value)) != value:
        return {"redacted": public}
    if value is None or isinstance(value, int | float | str):
        return value
    if isinstance(value, Tensor | np.ndarray):
        key = tensors.add(tensor := torch.as_tensor(value).detach())
        kind = "array" if isinstance(value, np.ndarray) else "host" if tensor.is_cpu else "device"
        return {"tensor": key, "kind": kind}
    if isinstance(value, dict):
        pairs = ([encode(x, f"{path}[{k!r}]", tensors) for x in (k, v)] for k, v in value.items())
        return {"dict": list(pairs)}
    if isinstance(value, PurePath):
        return {"path": encode(str(value), path, tensors)}
    if isinstance(value, torch.dtype):
        return {"dtype": str(value).removeprefix("torch.")}
    for name, kind_of in {**_SEQUENCES, "deque": deque}.items():
        if isinstance(value, kind_of):
            items = [encode(item, f"{path}[{n}]", tensors) for n, item in enumerate(value)]
            return {name: items, **({"maxlen": value.maxlen} if isinstance(value, deque) else {})}
    raise Failure(
        f"{path} is a {type(value).__name__}, and a checkpoint holds only tensors, numbers, text, "
        "and lists and dictionaries of them.\nHave state_dict() give those."
    )


def decode(tree: Any, read: Callable[[str], Tensor], device: torch.device) -> Any:
    """The inverse of `encode`. `read` returns a tensor by its key in the `TensorTable`."""
    if not isinstance(tree, dict):
        return tree
    if "tensor" in tree:
        tensor = read(tree["tensor"])
        return (
            tensor.numpy()
            if tree["kind"] == "array"
            else tensor.to(device)
            if tree["kind"] == "device"
            else tensor
        )
    if "redacted" in tree:
        return reveal(tree["redacted"])
    if "path" in tree:
        return Path(decode(tree["path"], read, device))
    if "float" in tree:
        return float(tree["float"])
    if "dtype" in tree:
        return getattr(torch, tree["dtype"])
    if "dict" in tree:
        return {decode(k, read, device): decode(v, read, device) for k, v in tree["dict"]}
    name = next(key for key in tree if key != "maxlen")
    items = [decode(item, read, device) for item in tree[name]]
    return deque(items, tree["maxlen"]) if name == "deque" else _SEQUENCES[name](items)
