"""Copy checkpoints between run folders, for `checkpoint.load` and the `evaluate` command.

A checkpoint's files are never modified in place, so a hard link serves as a copy.
"""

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
    """Copy a checkpoint into `parent` atomically: it gets its final name only when complete."""
    draft = parent / f".{checkpoint.name}.copy"
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(parents=True)
    for file in checkpoint.iterdir():
        link_or_copy(file, draft / file.name)
    return draft.rename(parent / checkpoint.name)


def inherit_best(loaded: Path, parent: Path, cost: Callable[[Mapping[str, Any]], float]) -> None:
    """Copy the best checkpoint up to the step of `loaded` to a run that continues from `loaded`."""
    if loaded not in manifest.newest_first(loaded.parent):  # the user has renamed it
        return
    costs = manifest.costs_in(loaded.parent, cost)
    best = manifest.best_of(
        {step: costs[step] for step in costs if step <= manifest.step_of(loaded)}
    )
    if best is not None:
        # Copy the loaded one first: a requeued job resumes from the newest checkpoint that it has.
        for checkpoint in dict.fromkeys([loaded, loaded.with_name(manifest.folder_name(best))]):
            copy_checkpoint(checkpoint, parent)
