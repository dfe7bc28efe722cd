"""Give another folder a checkpoint. Its files never change, so hard links do as copies."""

import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from launcher.checkpoints import manifest


def link_or_copy(source: Path | str, target: Path | str) -> None:
    try:
        Path(target).hardlink_to(source)
    except OSError:  # another file system, or another user's file
        shutil.copyfile(source, target)


def copy_checkpoint(checkpoint: Path, parent: Path) -> Path:
    """It gets its name in `parent` only once it is whole."""
    draft = parent / f".{checkpoint.name}.copy"
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(parents=True)
    for file in checkpoint.iterdir():
        link_or_copy(file, draft / file.name)
    return draft.rename(parent / checkpoint.name)


def inherit_best(loaded: Path, parent: Path, cost: Callable[[Mapping[str, Any]], float]) -> None:
    """Give a run that goes on from the checkpoint `loaded` the best one up to that step."""
    if loaded not in manifest.newest_first(loaded.parent):  # it has been given another name
        return
    costs = manifest.costs_in(loaded.parent, cost)
    best = manifest.best_of(
        {step: costs[step] for step in costs if step <= manifest.step_of(loaded)}
    )
    if best is not None:
        # The loaded one first, since a job that is requeued goes on from the newest that it has.
        for checkpoint in dict.fromkeys([loaded, loaded.with_name(manifest.folder_name(best))]):
            copy_checkpoint(checkpoint, parent)
