"""A copy of the code, so that a job that waits or is requeued runs what was submitted.

The job imports from the copy and works in the original folder, so relative paths keep their
meaning. What is not source is linked, for code that looks for data beside itself.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from launcher.base import limits
from launcher.base.errors import Refusal
from launcher.base.shipped import FOLDERS, PACKAGE, SHIPPED

_CODE = (".py", ".pyi", ".so", ".pyx", ".c", ".cc", ".cpp", ".cu", ".cuh", ".h", ".hpp", ".sh")
_SMALL_TEXT = (".yaml", ".yml", ".json", ".toml", ".cfg", ".ini", ".txt", ".jinja", ".md")
_LEFT_OUT = ("outputs", "multirun", "wandb", "__pycache__", "node_modules")
_ENVIRONMENT = ("pyvenv.cfg", "conda-meta")
_MARKS_OF_NO_SOURCE = (*_ENVIRONMENT, ".launcher", "run.json", "sweep.json")
_CROWDED = 500  # a folder with so many entries and no Python among them is data


def import_paths(project: Path, snapshot: Path) -> list[Path]:
    """Where a job looks for modules first. Packages installed from the project move with it."""
    inside = [
        snapshot / "project" / path.relative_to(project)
        for path in (Path(entry).absolute() for entry in sys.path)
        if path.is_relative_to(project)
        and not any((folder / mark).exists() for folder in path.parents for mark in _ENVIRONMENT)
    ]
    return list(dict.fromkeys([snapshot / "packages", snapshot / "project", *inside]))


def take_snapshot(project: Path, snapshot: Path) -> None:
    package = snapshot / "packages" / "launcher"
    ignore = shutil.ignore_patterns("__pycache__")
    shutil.copytree(PACKAGE, package, ignore=ignore)
    for part in FOLDERS:
        shutil.copytree(SHIPPED / part, package / part, ignore=ignore, dirs_exist_ok=True)
    _Copier(project).copy(project, snapshot / "project")


class _Copier:
    """Copies a project's source within the size limits, and links the rest."""

    def __init__(self, project: Path) -> None:
        self.project = project
        self.ignored = _ignored_folders(project)
        self.copied = 0
        self.seen = {project.resolve()}

    def copy(self, source: Path, target: Path) -> None:
        target.mkdir(parents=True)
        for path in source.iterdir():
            if path.name.startswith(".") or not os.access(path, os.R_OK):
                continue
            if path.is_dir() and (path.name in _LEFT_OUT and not _is_package(path)):
                continue
            if path.is_dir() and any((path / mark).exists() for mark in _MARKS_OF_NO_SOURCE):
                continue
            if path.is_dir() and self._may_hold_source(path):
                self.seen.add(path.resolve())
                self.copy(path, target / path.name)
            elif path.is_file() and self._is_source(path):
                shutil.copy2(path, target / path.name)
            else:
                (target / path.name).symlink_to(path)

    def _may_hold_source(self, folder: Path) -> bool:
        if folder.resolve() in self.seen:
            return False
        names = os.listdir(folder)  # noqa: PTH208 (no need of a million Path objects)
        if any(name.endswith(".py") for name in names):
            return True
        return len(names) < _CROWDED and folder not in self.ignored and not folder.is_symlink()

    def _is_source(self, path: Path) -> bool:
        size = path.stat().st_size
        if path.suffix not in _CODE:
            fits = size <= limits.SNAPSHOT_FILE_BYTES and self.copied < limits.SNAPSHOT_BYTES // 4
            if not (path.suffix in _SMALL_TEXT and fits):
                return False
        self.copied += size
        if self.copied > limits.SNAPSHOT_BYTES:
            raise Refusal(
                f"{self.project} holds over {limits.SNAPSHOT_BYTES >> 20} MB of source, the limit "
                "for a code snapshot.\nSubmit from the project's own folder."
            )
        return True


def _is_package(folder: Path) -> bool:
    return (folder / "__init__.py").exists()


def _ignored_folders(project: Path) -> set[Path]:
    command = [
        "git",
        "ls-files",
        "-z",
        "--others",
        "--ignored",
        "--exclude-standard",
        "--directory",
    ]
    try:
        listing = subprocess.run(command, cwd=project, capture_output=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        return set()
    return {project / os.fsdecode(name) for name in listing.split(b"\0") if name.endswith(b"/")}
