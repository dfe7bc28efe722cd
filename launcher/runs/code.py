"""The layout of a code snapshot, and how a process imports from one."""

import json
import sys
from pathlib import Path

from launcher.base.files import write_json
from launcher.base.shipped import VERSION, adopt_shipped_folders
from launcher.runs.reading import read_stored

PACKAGES, PROJECT = Path("packages"), Path("project")  # the launcher is in the first
# Beside the launcher. With `-m`, Python would look for modules in the live project first.
TASK_SCRIPT = "launcher_task.py"
_INDEX = "index.json"


def write_index(snapshot: Path, import_roots: list[Path]) -> None:
    write_json(snapshot / _INDEX, {"launcher": VERSION, "roots": list(map(str, import_roots))})


def read_index(snapshot: Path) -> tuple[str, list[Path]]:
    """The version of the launcher in it, and the folders in it that are on the import path."""

    def parse(contents: bytes) -> tuple[str, list[Path]]:
        index = json.loads(contents)
        return index["launcher"], list(map(Path, index["roots"]))

    fix = "Restore that snapshot of the code, or resume each unfinished job by its own folder."
    return read_stored(snapshot / _INDEX, parse, fix)


def import_paths(snapshot: Path, roots: list[Path] | None = None) -> list[Path]:
    """Where a job looks for modules first. `roots` are for a snapshot that is yet to be taken."""
    return [snapshot / root for root in roots or read_index(snapshot)[1]]


def shipped_in(snapshot: Path) -> Path:
    """The folder that has the snapshot's own conf/ and recipes/."""
    return snapshot / PACKAGES / "launcher"


def import_from(snapshot: Path) -> None:
    """Have this process take the user's modules and the shipped recipes from a snapshot."""
    paths = list(map(str, import_paths(snapshot)))
    sys.path[:] = [*paths, *(path for path in sys.path if path not in paths)]
    adopt_shipped_folders(shipped_in(snapshot))
