"""Rebuild a damaged file of frozen weights from the recipe's initial weights.

All checkpoints of a run hard-link to the same file, so falling back to an earlier one would not
help. A resume and `Run.model` call `rebuild_frozen` when only such files fail their checksums.
"""

import math
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor

from launcher.base.notices import notice
from launcher.checkpoints import manifest
from launcher.checkpoints.copying import link_or_copy
from launcher.checkpoints.pieces import pieces_from
from launcher.checkpoints.tensorfile import Entry, describe, write_tensors
from launcher.distributed.shard import Order

WeightGetter = Callable[[str], Tensor | None]
"""Returns the full, unsharded initial value of the parameter with the given name."""


def are_frozen(files: Iterable[str]) -> bool:
    return all(name.startswith("frozen-") for name in files)


def rebuild_frozen(
    folder: Path,
    saved: manifest.Manifest,
    files: list[str],
    weights: WeightGetter,
    writes: bool = True,
) -> bool:
    """Rewrite `files` from `weights`, and return whether all match the manifest's checksums.

    A rank with `writes=False` only takes part in gathering the weights, and returns False.
    """
    is_rebuilt = writes
    for name in files:
        entries = _gather_entries(saved, name, weights, keep_values=writes)
        is_rebuilt = is_rebuilt and describe(entries, lambda: None) == saved["files"][name]
        if is_rebuilt:
            try:
                write_tensors(folder / name, entries)
            except OSError:
                is_rebuilt = False
            else:
                _relink_other_checkpoints(folder / name, saved["files"][name])
                notice(f"{folder / name} was damaged, and has been rebuilt from the recipe.")
    return is_rebuilt


def _gather_entries(
    saved: manifest.Manifest, file: str, weights: WeightGetter, keep_values: bool
) -> dict[str, Entry]:
    """Fetch each tensor of `file`. `weights` may be a collective, so every rank must call it."""
    entries = {}
    for key, tensor in saved["tensors"].items():
        piece = next((piece for piece in pieces_from(tensor) if piece["file"] == file), None)
        whole = weights(key.partition("/")[2]) if piece else None
        if piece and keep_values and whole is not None and list(whole.shape) == tensor["shape"]:
            ordered = Order(*tensor["order"]).apply(whole) if "order" in tensor else whole
            values = ordered.detach().reshape(-1)[piece["start"] :][: piece["size"]]
            shape = (
                tensor["shape"] if piece["size"] == math.prod(tensor["shape"]) else [len(values)]
            )
            parts = [values.to("cpu", copy=True)]
            entries[key] = Entry(getattr(torch, tensor["dtype"]), shape, parts.copy)
    return entries


def _relink_other_checkpoints(rebuilt: Path, description: object) -> None:
    """Point the run's other checkpoints, which still link to the damaged file, at the new one."""
    for other in manifest.newest_first(rebuilt.parent.parent):
        with suppress(OSError, manifest.Damaged):
            if (
                other != rebuilt.parent
                and manifest.read(other)["files"].get(rebuilt.name) == description
            ):
                draft = other / f".{rebuilt.name}.rebuilt"
                link_or_copy(rebuilt, draft)
                draft.replace(other / rebuilt.name)
