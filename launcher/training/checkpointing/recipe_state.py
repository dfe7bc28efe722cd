"""The recipe's own state in a checkpoint. Ranks that have the same as rank 0 store none."""

import json
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from launcher.base.errors import some
from launcher.base.notices import notice
from launcher.checkpoints import trees
from launcher.checkpoints.reader import Reader
from launcher.data.checksums import sample_checksum
from launcher.distributed.state import Collection, TrainState
from launcher.distributed.world import World
from launcher.framework import FrameworkRecipe
from launcher.inspection.state import DATA, Change, Fingerprints, RecipeState
from launcher.training.runner import ModelRunner

KEY = "recipe_state"
Checksum = int | None  # None for a recipe that is as it was built


def capture(runner: ModelRunner, world: World) -> tuple[TrainState, set[Checksum]]:
    """Also returns the checksums that the ranks' states have. All ranks must call it."""
    table = trees.TensorTable()
    own = _encoded(_changes(runner), table)
    marks = world.gather(_checksum(own, table))
    if all(mark is None for mark in marks):
        return TrainState({}, {}), {None}
    stores = world.rank == 0 or marks[world.rank] != marks[0]
    everyone = world.collect(own if stores else None)
    tensors = {f"{world.rank}/{key}": tensor for key, tensor in table.items() if stores}
    return TrainState({KEY: Collection.whole(tensors)}, {KEY: everyone}), set(marks)


def checksum(runner: ModelRunner) -> Checksum:
    table = trees.TensorTable()
    return _checksum(_encoded(_changes(runner), table), table)


def _checksum(encoded: dict[str, Any], table: trees.TensorTable) -> Checksum:
    return sample_checksum([json.dumps(encoded), *table.values()]) if encoded else None


def restore(state: RecipeState, world: World, reader: Reader, with_data: bool) -> None:
    """On another number of ranks than has saved it, all get that of rank 0."""
    everyone = reader.manifest.get(KEY, [{}])
    has_own = len(everyone) == world.size and everyone[world.rank] is not None
    if len(everyone) != world.size and any(each is not None for each in everyone[1:]):
        notice(f"each rank had its own {some(everyone[0])}, and all go on with that of rank 0.")
    changes = saved_in(reader, world.rank if has_own else 0, world.device)
    state.apply({p: each for p, each in changes.items() if with_data or not p.startswith(DATA)})


def saved_in(reader: Reader, rank: int, device: torch.device) -> dict[str, Change]:
    """One rank's changed attributes, by their paths."""
    saved = reader.manifest.get(KEY, [{}])[rank]
    return _decoded(saved, lambda key: reader.read(f"{KEY}/{rank}/{key}"), device)


def share_changes(runner: ModelRunner, before: Fingerprints) -> None:
    """Give all ranks the state that rank 0 alone has changed. All must call it."""
    world, state, table = runner.world, runner.inspector.state, trees.TensorTable()
    changes = state.changes(since=before)[0] if world.rank == 0 else {}
    saved = _encoded(changes, table)
    saved, tensors = world.broadcast((saved, {key: each.cpu() for key, each in table.items()}))
    if world.rank:
        state.apply(_decoded(saved, tensors.__getitem__, world.device))


def _encoded(changes: Mapping[str, Change], table: trees.TensorTable) -> dict[str, Any]:
    return {
        path: [trees.encode(c.value, path, table), c.is_in_place] for path, c in changes.items()
    }


def _decoded(
    saved: Mapping[str, Any], read: Callable[[str], Tensor], device: torch.device
) -> dict[str, Change]:
    return {
        path: Change(trees.decode(tree, read, device), is_in_place)
        for path, (tree, is_in_place) in saved.items()
    }


def _changes(runner: ModelRunner) -> dict[str, Change]:
    changes, lost = runner.inspector.state.changes()
    runner.inspector.warnings.on_unsaved(filter(runner.inspector.state.was_saveable, lost))
    if isinstance(recipe := runner.recipe, FrameworkRecipe):
        return {path: c._replace(value=recipe.to_save(c.value)) for path, c in changes.items()}
    return changes
