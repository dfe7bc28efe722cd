"""What git is told to ignore, which is how people mark secrets, data and results."""

import os
import re
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

_LIST = ("ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory")


def ignored_in(folder: Path) -> set[Path]:
    """The ignored files and folders under `folder`. Without git, none."""
    with suppress(OSError):
        # Status 1 means a repository that does not ignore the folder itself, with all in it.
        status = _git(folder, "check-ignore", "-q", ".").returncode
        if status == 1:
            return _listed(folder)
        # Otherwise, as in a project that rsync has brought here, the rules are applied afresh.
        inherited = [f"--exclude={rule}" for rule in _rules_above(folder)] if status == 0 else []
        if inherited or (folder / ".gitignore").exists():
            with tempfile.TemporaryDirectory() as empty:
                _git(folder, "init", "-q", "--bare", empty)
                return _listed(folder, [f"--git-dir={empty}", "--work-tree=."], inherited)
    return set()


def _rules_above(folder: Path) -> Iterator[str]:
    """The repository's rules that go by a name at any depth, such as `secrets.yaml`."""
    for parent in folder.resolve().parents:
        with suppress(OSError):
            for line in (parent / ".gitignore").read_text(errors="replace").splitlines():
                if re.fullmatch(r"(\*\*/)?[^#!/][^/]*/?", line) and line.strip("*/ "):
                    yield line.rstrip()
        if (parent / ".git").exists():
            return


def _listed(folder: Path, where: Sequence[str] = (), rules: Sequence[str] = ()) -> set[Path]:
    names = _git(folder, *where, *_LIST, *rules).stdout.split(b"\0")
    return {folder / os.fsdecode(name) for name in names} - {folder}


def _git(folder: Path, *arguments: str) -> subprocess.CompletedProcess[bytes]:
    return subprocess.run(["git", *arguments], cwd=folder, capture_output=True)
