"""Write a snapshot of the project, of editable installs and, for queued jobs, of the launcher."""

import shutil
import sys
from collections.abc import Mapping
from functools import partial
from pathlib import Path

from launcher.base import limits
from launcher.base.shipped import FOLDERS, PACKAGE, SHIPPED, VERSION
from launcher.clusters.snapshot.contents import SnapshotContents, TooLarge, is_in_environment
from launcher.clusters.snapshot.editables import Editable, find_editables
from launcher.records import code

_UNFINISHED = shutil.ignore_patterns("*.pyc.*")  # that another process is writing just now


def next_snapshot(folder: Path) -> Path:
    """A place for a new snapshot in the folder of a run or a sweep."""
    taken = [path.name.removeprefix("code-") for path in (folder / ".launcher").glob("code-*")]
    return folder / ".launcher" / f"code-{max(map(int, filter(str.isdigit, taken)), default=0) + 1}"


class ProjectCode:
    """Takes snapshots of the code that a command can import, apart from installed packages."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        entries = (Path(entry).absolute() for entry in sys.path)
        inside = [p for p in entries if p.is_relative_to(folder) and not is_in_environment(p)]
        self._editables = {
            Path("editable", str(number)): editable
            for number, editable in enumerate(find_editables(besides=[folder, *inside]))
        }
        roots = [code.PROJECT / path.relative_to(folder) for path in (folder, *inside)]
        for place, editable in self._editables.items():
            roots += [place / parent.relative_to(editable.root) for parent in editable.parents]
        self.import_roots = list(dict.fromkeys([code.PACKAGES, *roots]))

    def take_snapshot(self, snapshot: Path, more: Mapping[Path, Path] | None = None) -> list[str]:
        """Write a full snapshot, with the launcher, and return notices for the user.

        `more` maps paths inside the snapshot to further folders to copy there.
        """
        contents = SnapshotContents(snapshot, limits.SNAPSHOT_BYTES)
        for place, folder in {code.PROJECT: self._folder, **(more or {})}.items():
            contents.add_root(folder, place)
        _copy_launcher(snapshot)
        self._write(contents, snapshot, VERSION)
        return contents.notices()

    def keep_code(self, snapshot: Path) -> None:
        """Write a small snapshot without the launcher, for jobs that start here at once.

        From a folder with too much source, such as a home directory, it takes only what is
        imported.
        """
        new_contents = partial(SnapshotContents, snapshot, limits.KEPT_CODE_BYTES, linked=[PACKAGE])
        try:
            (contents := new_contents()).add_root(self._folder, code.PROJECT)
        except TooLarge:
            (contents := new_contents()).add_imported(self._folder, code.PROJECT)
        snapshot.mkdir(parents=True, exist_ok=True)
        self._write(contents, snapshot, None)

    def _write(self, contents: SnapshotContents, snapshot: Path, launcher: str | None) -> None:
        for place, editable in self._editables.items():
            _add_editable(contents, editable, place)
        contents.write()
        origins = {str(place): str(each.root) for place, each in self._editables.items()}
        code.write_index(snapshot, code.SnapshotIndex(launcher, self.import_roots, origins))


def renew_launcher(snapshot: Path) -> None:
    """Update a snapshot's copy of the launcher, since an older one might not read a new plan."""
    index = code.read_index(snapshot)
    if index.launcher != VERSION:
        shutil.rmtree(code.shipped_in(snapshot), ignore_errors=True)
        _copy_launcher(snapshot)
        code.write_index(snapshot, index._replace(launcher=VERSION))


def _copy_launcher(snapshot: Path) -> None:
    """Copy the launcher with its bytecode, which every task would otherwise compile."""
    package = code.shipped_in(snapshot)
    shutil.copytree(PACKAGE, package, ignore=_UNFINISHED)
    for part in FOLDERS:
        shutil.copytree(SHIPPED / part, package / part, ignore=_UNFINISHED, dirs_exist_ok=True)
    script = (
        "from launcher.clusters.slurm.task import main\n\nif __name__ == '__main__':\n    main()\n"
    )
    package.with_name(code.TASK_SCRIPT).write_text(script)


def _add_editable(contents: SnapshotContents, editable: Editable, place: Path) -> None:
    contents.add_parts(editable.root, place, set(editable.modules.values()), editable.hidden())
    for name, path in editable.modules.items():
        if path.name.partition(".")[0] != name:  # its build settings give the folder another name
            contents.add_alias(code.PACKAGES / name, place / path.relative_to(editable.root))
