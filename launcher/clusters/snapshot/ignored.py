"""Find the files that git ignores, which is how people mark secrets, data and results.

In a repository, git itself is asked: only it knows the tracked files, which no rule applies to, and
the user's global rules. Elsewhere, as in a project that rsync has brought here or on a machine
without git, `pathspec` applies the .gitignore files.
"""

import os
import re
import subprocess
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pathspec import GitIgnoreSpec

_LIST = ("ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory")


class IgnoredPaths:
    """The ignored files and folders under some root folders. Test a path with `in`."""

    def __init__(self) -> None:
        self._listed: set[Path] = set()
        self._is_listed: dict[Path, bool] = {}  # for each root, whether git has answered
        self._specs: dict[Path, GitIgnoreSpec | None] = {}  # by the folder of their .gitignore

    def add_root(self, folder: Path) -> None:
        status = None
        with suppress(OSError):  # git is not installed
            status = _git(folder, "check-ignore", "-q", ".").returncode
        is_inside = not folder.is_symlink() and not self._is_listed.keys().isdisjoint(
            folder.parents
        )
        if status not in (0, 1) and is_inside:  # the rules of the root around it still apply
            return
        self._is_listed[folder] = status == 1
        if status == 1:  # a repository that does not ignore the folder itself
            names = filter(None, _git(folder, *_LIST).stdout.split(b"\0"))
            self._listed |= {folder / os.fsdecode(name) for name in names} - {folder}
        elif status == 0:  # one that does, so git would list the whole project as ignored
            self._specs[folder] = _compile([*_rules_above(folder), *_rules_in(folder)])

    def __contains__(self, path: Path) -> bool:
        root = next((folder for folder in path.parents if folder in self._is_listed), None)
        if root is None or self._is_listed[root]:
            return path in self._listed
        for folder in path.parents[: path.parents.index(root) + 1]:  # the nearest rule decides
            if folder not in self._specs:
                self._specs[folder] = _compile(_rules_in(folder))
            if (spec := self._specs[folder]) is not None:
                is_folder = path.is_dir() and not path.is_symlink()
                name = f"{path.relative_to(folder)}{'/' * is_folder}"
                if (is_ignored := spec.check_file(name).include) is not None:
                    return is_ignored
        return False

    def covers(self, path: Path) -> bool:
        """Whether the path is ignored, or lies in a folder that is."""
        return any(each in self for each in (path, *path.parents))


def _compile(rules: Iterable[str]) -> "GitIgnoreSpec | None":
    if not (rules := list(rules)):
        return None
    from pathspec import GitIgnoreSpec

    valid: list[Any] = []
    for rule in rules:
        with suppress(ValueError, re.error):  # git skips a malformed rule, and pathspec raises
            valid += GitIgnoreSpec.from_lines([rule]).patterns
    return GitIgnoreSpec(valid)


def _rules_in(folder: Path) -> list[str]:
    with suppress(OSError):
        return (folder / ".gitignore").read_text("utf-8-sig", "surrogateescape").splitlines()
    return []


def _rules_above(folder: Path) -> Iterator[str]:
    """The repository's rules that match a name at any depth, such as `secrets.yaml`."""
    for parent in folder.resolve().parents:
        for rule in _rules_in(parent):
            if re.fullmatch(r"(\*\*/)?[^#!/][^/]*/?", rule) and rule.strip("*/ "):
                yield rule
        if (parent / ".git").exists():
            return


def _git(folder: Path, *arguments: str) -> subprocess.CompletedProcess[bytes]:
    return subprocess.run(["git", *arguments], cwd=folder, capture_output=True)
