"""What git is told to ignore, which is how people mark secrets, data and results."""

import os
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

_LIST = ("ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory")


def ignored_in(folder: Path) -> set[Path]:
    """The ignored files and folders under `folder`. Without git, none."""
    with suppress(OSError):
        # Status 1 means a repository that does not ignore the folder itself, with all in it.
        if _git(folder, "check-ignore", "-q", ".").returncode == 1:
            return _listed(folder)
        if (folder / ".gitignore").exists():  # as in a project that rsync has brought here
            with tempfile.TemporaryDirectory() as empty:
                _git(folder, "init", "-q", "--bare", empty)
                return _listed(folder, f"--git-dir={empty}", "--work-tree=.")
    return set()


def _listed(folder: Path, *options: str) -> set[Path]:
    names = _git(folder, *options, *_LIST).stdout.split(b"\0")
    return {folder / os.fsdecode(name) for name in names} - {folder}


def _git(folder: Path, *arguments: str) -> subprocess.CompletedProcess[bytes]:
    return subprocess.run(["git", *arguments], cwd=folder, capture_output=True)
