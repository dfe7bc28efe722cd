"""Join what `predict` gave for each micro-batch: for `score`, or into a row for each sample."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from launcher.base.errors import Failure
from launcher.base.nested import map_members, map_tensors, member_names, members_of
from launcher.base.notices import notice


class Ambiguous(Failure):
    """Predictions that have two readings, unless a micro-batch of another size rules one out."""


def on_host(prediction: Any) -> Any:
    def take(tensor: Tensor) -> Tensor:
        is_half = tensor.dtype in (torch.float16, torch.bfloat16)
        return tensor.detach().to("cpu", torch.float32 if is_half else None, copy=True)

    return map_tensors(take, prediction)


def join(parts: Sequence[Any], samples: Sequence[int], chain: type[list[Any]] = list) -> Any:
    """The parts' tensors concatenated, and their lists that have an item per sample chained.

    `samples` has the number of samples of each part, and `chain` is the type of the chained lists.
    """
    first = parts[0]
    if isinstance(first, Tensor):
        return _concatenated(parts, samples)
    if chain is _BySample and isinstance(first, np.ndarray) and list(map(len, parts)) == samples:
        return chain(row for part in parts for row in part)
    if not _may_be_by_sample(parts, samples):
        return _joined_by_member(parts, samples, chain)
    chained = chain(item for part in parts for item in part)
    try:
        columns = _joined_by_member(parts, samples, chain)
    except Failure:
        return chained
    found = (
        f"predict() gives a list of {len(first)} items with as many rows each, for as many samples"
    )
    if _has_only_tensors(first):
        notice(
            f"{found}, and each item is taken for a column. For columns, give a tuple; for an item "
            "per sample, stack them."
        )
        return columns
    if len(first) == 1 or all(isinstance(item, Mapping) for item in first):
        return chained
    raise Ambiguous(
        f"{found}, so an item could be a column or a sample.\nFor columns, give a dict of lists; "
        "for an item per sample, give a list of dicts."
    )


class _BySample(list[Any]):
    """A chained list, as opposed to a list of columns."""


def by_sample(parts: Sequence[Any], samples: Sequence[int]) -> list[Any]:
    """Each sample's own prediction, as lists, dictionaries and scalars."""

    def rows(joined: Any) -> list[Any]:
        if isinstance(joined, Tensor | _BySample):
            return list(_plain(joined))
        if isinstance(columns := _as_container(joined), dict):
            values = zip(*map(rows, columns.values()), strict=True)
            return [dict(zip(columns, row, strict=True)) for row in values]
        return list(map(list, zip(*map(rows, columns), strict=True)))

    return rows(join(parts, samples, _BySample))


def _plain(value: Any) -> Any:
    if isinstance(value, Tensor | np.ndarray | np.generic):
        return value.tolist()
    if isinstance(own := _as_container(value), dict):
        return {key: _plain(item) for key, item in own.items()}
    return list(map(_plain, own)) if isinstance(own, list) else own


def _as_container(value: Any) -> Any:
    """A dictionary for what has named members, a list for other containers, or else the value."""
    if (members := members_of(value)) is None:
        return value
    if isinstance(value, list | tuple) and not hasattr(value, "_fields"):
        return members
    names = value if isinstance(value, Mapping) else member_names(value)
    return dict(zip(map(str, names), members, strict=True))


def _has_only_tensors(value: Any) -> bool:
    members = members_of(value)
    return isinstance(value, Tensor) if members is None else all(map(_has_only_tensors, members))


def _may_be_by_sample(parts: Sequence[Any], samples: Sequence[int]) -> bool:
    """A tuple counts only if it has plain values, since torch collates strings into one."""
    return all(
        (type(part) is list or (type(part) is tuple and all(map(_is_plain, part))))
        and len(part) == count
        for part, count in zip(parts, samples, strict=True)
    )


def _is_plain(item: Any) -> bool:
    return not isinstance(item, Tensor) and members_of(item) is None


def _joined_by_member(parts: Sequence[Any], samples: Sequence[int], chain: type[list[Any]]) -> Any:
    first = parts[0]
    is_mapping = all(isinstance(part, Mapping) for part in parts)
    if is_mapping and any(part.keys() != first.keys() for part in parts):
        raise Failure("the recipe's predict() gave other keys from one batch to the next.")
    if is_mapping:
        parts = [{key: part[key] for key in first} for part in parts]
    members = [each for each in map(members_of, parts) if each is not None]
    if len(members) < len(parts) or len(set(map(len, members))) > 1:
        raise Failure(
            f"the recipe's predict() gave a {type(first).__name__} that has no item for each "
            "sample.\nGive tensors with one row per sample, or lists with one item per sample."
        )
    columns = zip(*members, strict=True)
    return map_members(lambda _: join(next(columns), samples, chain), first)


def _concatenated(tensors: Sequence[Tensor], samples: Sequence[int]) -> Tensor:
    for tensor, count in zip(tensors, samples, strict=True):
        if not isinstance(tensor, Tensor) or tensor.shape[:1] != (count,):
            raise Failure(
                f"the recipe's predict() gave shape {list(getattr(tensor, 'shape', []))} for "
                f"{count} samples.\nEach tensor must have one row per sample."
            )
    if len({tensor.shape[1:] for tensor in tensors}) > 1:
        raise Failure(
            "the recipe's predict() gave rows of different shapes.\n"
            "Pad them to one, or give a list with a tensor for each sample."
        )
    return torch.cat(list(tensors))
