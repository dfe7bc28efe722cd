"""The layout of a code snapshot, and how a process imports from one.

A snapshot is a copy of the project's code, so that later edits cannot change a queued or resumed
job. `clusters/snapshot/` takes it.
"""

import filecmp
import json
import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

from launcher.base.files import write_json
from launcher.base.shipped import PACKAGE, SHIPPED, adopt_shipped_folders
from launcher.records.folder import RunFolder
from launcher.records.reading import read_stored
from launcher.records.stored import load_plan

PACKAGES, PROJECT = Path("packages"), Path("project")  # the launcher's copy is in `packages`
# A SLURM task's entry script, next to the launcher. `python -m` would try the live project first.
TASK_SCRIPT = "launcher_task.py"
_INDEX = "index.json"


class SnapshotIndex(NamedTuple):
    """The contents of a snapshot's index.json."""

    launcher: str | None  # the version of the launcher's copy, if the snapshot has one
    roots: list[Path]  # the folders in it that are on the import path
    origins: dict[str, str]  # each editable install's path in the snapshot, and its live folder


class CodeVersion(TypedDict):
    """An entry of `code` in run.json: the code that has trained a run from some step on."""

    step: int
    snapshot: str | None  # relative to the run's folder
    git_commit: str | None
    git_dirty: bool | None


def write_index(snapshot: Path, index: SnapshotIndex) -> None:
    write_json(snapshot / _INDEX, index._asdict() | {"roots": list(map(str, index.roots))})


def read_index(snapshot: Path) -> SnapshotIndex:
    def parse(contents: bytes) -> SnapshotIndex:
        index = json.loads(contents)
        return SnapshotIndex(
            index["launcher"], list(map(Path, index["roots"])), index.get("origins", {})
        )

    fix = "Restore that snapshot of the code, or resume each unfinished job by its own folder."
    return read_stored(snapshot / _INDEX, parse, fix)


def snapshot_of(run: Path, versions: Sequence[Mapping[str, Any]], step: int | None) -> Path | None:
    """Return the snapshot that trained `step`, or the latest for None, if it still exists."""
    earlier = [each for each in versions if step is None or each["step"] < step] or versions[:1]
    name = earlier[-1]["snapshot"] if earlier else None
    snapshot = Path(os.path.normpath(run / name)) if name else None
    return snapshot if snapshot and (snapshot / _INDEX).is_file() else None


def last_snapshot(run: RunFolder) -> Path | None:
    """The snapshot that has last trained a run, or that it was to run, if it still exists."""
    record = run.load()
    planned = [] if record.code else [load_plan(run.path).code]
    versions = record.code or [{"step": 0, **each} for each in planned if each]
    if not versions and record.slurm_logs:  # release 0.2 kept one for each submission only
        taken = (run.path / record.slurm_logs).parent.glob(".launcher/code-*")
        in_order = sorted(taken, key=lambda path: (len(path.name), path.name))
        versions = [{"step": 0, "snapshot": path.absolute()} for path in in_order]
    return snapshot_of(run.path, versions, step=None)


def copied_files(snapshot: Path) -> dict[str, Path]:
    """The snapshot's copies of the user's files, by their paths as seen from the project."""
    origins = {str(PROJECT): "", **read_index(snapshot).origins}
    return {
        str(Path(origin, copy.relative_to(snapshot / place))): copy
        for place, origin in origins.items()
        for folder, _, names in os.walk(snapshot / place)
        for copy in (Path(folder, name) for name in names if not name.endswith(".pyc"))
        if not copy.is_symlink()
    }


def changed_files(snapshot: Path, project: Path) -> list[str]:
    """List the snapshot's files whose live versions differ or are gone, Python files first."""
    changed = [
        name
        for name, copy in copied_files(snapshot).items()
        if not ((project / name).is_file() and filecmp.cmp(copy, project / name))
    ]
    return sorted(changed, key=lambda name: (not name.endswith(".py"), Path(name)))


def import_paths(snapshot: Path, roots: list[Path] | None = None) -> list[Path]:
    """Return a job's first `sys.path` entries. Pass `roots` if the snapshot is not yet taken."""
    return [snapshot / root for root in roots or read_index(snapshot).roots]


def shipped_in(snapshot: Path) -> Path:
    """The folder that has the snapshot's own conf/ and recipes/."""
    return snapshot / PACKAGES / "launcher"


def import_from(snapshot: Path, project: Path | None = None) -> None:
    """Make this process import the user's modules, and any shipped recipes, from a snapshot.

    Packages that are already imported from `project` load their remaining submodules from it too.
    """
    paths = list(map(str, import_paths(snapshot)))
    sys.path[:] = [*paths, *(path for path in sys.path if path not in paths)]
    if shipped_in(snapshot).is_dir():
        adopt_shipped_folders(shipped_in(snapshot))
    elif (snapshot / PROJECT / "launcher").resolve() == PACKAGE != SHIPPED:  # of a checkout
        adopt_shipped_folders(snapshot / PROJECT)
    for name, module in list(sys.modules.items()) if project else ():
        search_path = getattr(module, "__dict__", {}).get("__path__")
        if isinstance(search_path, list) and name.partition(".")[0] != "launcher":
            search_path[:] = [
                _copy_of(path_in_snapshot, snapshot, project) for path_in_snapshot in search_path
            ]


def _copy_of(folder: str, snapshot: Path, project: Path | None) -> str:
    if project and Path(folder).is_relative_to(project):
        copy = snapshot / PROJECT / Path(folder).relative_to(project)
        return str(copy) if copy.is_dir() else folder
    return folder
