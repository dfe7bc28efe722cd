"""Decide for each file whether a snapshot copies it, links to it or leaves it out."""

import os
import re
import shutil
import sys
from collections import deque
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial
from pathlib import Path

from launcher.base import limits
from launcher.base.errors import Refusal, some
from launcher.clusters.snapshot.ignored import IgnoredPaths

_CODE = (".py", ".pyi", ".so", ".pyx", ".c", ".cc", ".cpp", ".cu", ".cuh", ".h", ".hpp", ".sh")
_CONFIG = (".yaml", ".yml")
_SMALL_TEXT = (*_CONFIG, ".json", ".toml", ".cfg", ".ini", ".txt", ".md", ".jinja", ".j2", ".gin")
# Names that are well known to hold secrets. `tokenizer.json` and `tokens.txt` are not among them.
_SECRET = re.compile(
    r"(credentials|secrets|client_secret|id_(rsa|dsa|ecdsa|ed25519)|\.env).*|[._]netrc"
    r"|.*\.(pem|key|p12|pfx|token|env)"
    r"|(.*[-_.])?(credentials|secrets?|api[-_]?keys?)\.(json|ya?ml|toml|cfg|ini|txt|sh)"
    r"|(.*[-_.])?token\.(txt|json)"
    r"|(.*service[-_]?account.*|(.*[-_])?key|kaggle)\.json",
    re.IGNORECASE,
)
_RESULTS = ("outputs", "multirun", "wandb")  # at the top of a project
_CACHES = ("__pycache__", "node_modules")
_ENVIRONMENT = ("pyvenv.cfg", "conda-meta")
_CROWDED = 500  # so many entries that are neither code nor configs are a data set
_FEW_OTHERS = 20  # the most files that are not text, in a folder that is copied for its text
_LONGEST_SEARCH = 10_000  # entries, after which a folder counts as having no code


class TooLarge(Refusal):
    """There is more source than a snapshot may hold."""


def is_in_environment(path: Path) -> bool:
    return any((folder / mark).exists() for folder in path.parents for mark in _ENVIRONMENT)


class SnapshotContents:
    """Collects the copies and links of a snapshot. Nothing is written until `write`.

    In its methods, `place` is a path relative to the snapshot.
    """

    def __init__(self, snapshot: Path, max_bytes: int, linked: Collection[Path] = ()) -> None:
        """The folders in `linked` are never copied."""
        self._snapshot, self._max_bytes, self._linked = snapshot, max_bytes, linked
        self._copies: dict[Path, Path] = {}
        self._links: dict[Path, Path] = {}
        self._bytes = 0
        self._ignored = IgnoredPaths()
        self._crowded: list[Path] = []
        self._too_large: list[Path] = []
        files = (
            getattr(module, "__dict__", {}).get("__file__") for module in [*sys.modules.values()]
        )
        self._imported = {Path(file) for file in files if isinstance(file, str)}
        self._imported_from = {file.parent for file in self._imported}

    def add_root(self, folder: Path, place: Path) -> None:
        self._ignored.add_root(folder)
        self._add_contents(folder, place, ())

    def add_parts(self, root: Path, place: Path, parts: set[Path], hidden: set[Path]) -> None:
        """Add only `parts` of a folder as source, with links to what is around them."""
        self._ignored.add_root(root)
        ancestors = {
            folder for part in parts for folder in part.parents if folder.is_relative_to(root)
        }
        for path in (
            {root, *(path for ancestor in ancestors for path in _entries(ancestor))}
            - ancestors
            - hidden
        ):
            there = place / path.relative_to(root)
            if path in parts:
                self._add_or_link(partial(self._add, path, there, (root,)), path, there)
            else:
                self._links[there] = path

    def add_imported(self, root: Path, place: Path) -> None:
        """Add only a folder's own modules, and the folders in it that code is imported from."""
        imported = (file for file in self._imported if not is_in_environment(file))
        inside = (file.relative_to(root) for file in imported if file.is_relative_to(root))
        parts = {root / file.parts[0] for file in inside} | set(root.glob("*.py"))
        holding_runs = {path for path in _entries(root) if self._snapshot.is_relative_to(path)}
        self.add_parts(root, place, parts, holding_runs)

    def add_alias(self, place: Path, other: Path) -> None:
        self._links[place] = Path(os.path.relpath(other, place.parent))

    def write(self) -> None:
        for place in {place.parent for place in (*self._copies, *self._links)}:
            (self._snapshot / place).mkdir(parents=True, exist_ok=True)
        for place, path in self._copies.items():
            shutil.copy2(path, self._snapshot / place)
        for place, path in self._links.items():
            (self._snapshot / place).symlink_to(path)

    def notices(self) -> list[str]:
        """Notices about code that is linked or left out, and so is not frozen for the job."""
        linked = set(self._links.values())
        live = [file for file in self._imported if not linked.isdisjoint((file, *file.parents))]
        found = {
            "git ignores {}, so the snapshot links to it, and later edits of it reach the job.": [
                file for file in live if self._ignored.covers(file)
            ],
            "{} is too large for the snapshot, so later edits reach the job.": self._too_large,
            "{} has too many files to link, so the snapshot has only its code and configs. Reach "
            "the others by a relative path, not through __file__.": self._crowded,
        }
        return [
            text.format(some(sorted(map(str, paths)))) for text, paths in found.items() if paths
        ]

    def _add(self, path: Path, place: Path, above: tuple[Path, ...]) -> None:
        """Copy, link or skip one entry. `above` has the folders on the way here, to catch loops."""
        if not path.is_dir():
            is_copied = path.is_file() and self._copies_file(path)
            (self._copies if is_copied else self._links)[place] = path
        elif path.resolve() in above or _is_excluded(path, is_on_top=len(above) == 1):
            return  # a loop of links, or results, a cache or an environment
        elif self._is_never_copied(path) or not self._is_source_folder(path):
            if not self._snapshot.resolve().is_relative_to(path.resolve()):  # a link would loop
                self._links[place] = path
        elif path.is_symlink() or (path / ".git").exists():  # it has its own ignored files
            self._ignored.add_root(path)
            self._add_or_link(partial(self._add_contents, path, place, above), path, place)
        else:
            self._add_contents(path, place, above)

    def _add_contents(self, folder: Path, place: Path, above: tuple[Path, ...]) -> None:
        entries = _entries(folder)
        if _is_crowded([path.name for path in entries]):
            self._crowded.append(folder)
            few_texts = sum(p.suffix in _SMALL_TEXT for p in entries) < _CROWDED
            kept = (*_CODE, *(_SMALL_TEXT if few_texts else _CONFIG))
            entries = [p for p in entries if p.suffix in kept or self._holds_code(p)]
        for path in entries:
            if os.access(path, os.R_OK):
                self._add(path, place / path.name, (*above, folder.resolve()))

    def _add_or_link(self, add: Callable[[], None], path: Path, place: Path) -> None:
        """Call `add`, but link instead if that exceeds the size limit.

        This is for code from outside the project, which may be as large as a build of torch.
        """
        before = dict(self._copies), dict(self._links), self._bytes
        try:
            add()
        except TooLarge:
            self._copies, self._links, self._bytes = before
            self._links[place] = path
            self._too_large.append(path)

    def _is_never_copied(self, folder: Path) -> bool:
        return folder in self._linked or self._is_ignored(folder) or self._is_secret(folder)

    def _is_secret(self, path: Path) -> bool:
        """Run folders get shared, so a copy would leak. Imported modules are code all the same."""
        if not _SECRET.fullmatch(path.name):
            return False
        return not any(file.is_relative_to(path) for file in self._imported)

    def _is_ignored(self, path: Path) -> bool:
        """Whether git ignores it, or what it is a link to."""
        real = path.resolve() if path.is_symlink() else path
        return path in self._ignored or self._ignored.covers(real)

    def _is_source_folder(self, folder: Path) -> bool:
        """Whether it is worth going into: it has code, or little else than configs and text."""
        if folder in self._imported_from or _is_package(folder):
            return True
        if _is_crowded(_names(folder)):
            return False
        names = self._names_below(folder)
        if any(name.endswith(_CODE) for name in names):
            return True
        texts = [name for name in names if name.endswith(_SMALL_TEXT)]
        return bool(texts) and not _is_crowded(names) and len(names) - len(texts) <= _FEW_OTHERS

    def _holds_code(self, folder: Path) -> bool:
        return any(name.endswith((*_CODE, *_CONFIG)) for name in self._names_below(folder))

    def _names_below(self, folder: Path) -> list[str]:
        """Its files at any depth, as far as the first code or the end of a short search."""
        found: list[str] = []
        seen, pending = 0, deque([folder])
        while pending and seen < _LONGEST_SEARCH:
            names = _names(current := pending.popleft())
            seen += len(names)
            inner = [] if _is_crowded(names) else [n for n in names if (current / n).is_dir()]
            found += set(names).difference(inner)
            if any(name.endswith(_CODE) for name in names):
                break
            paths = (current / name for name in inner)
            pending += (p for p in paths if p not in self._ignored and not _is_excluded(p))
        return found

    def _copies_file(self, path: Path) -> bool:
        if path in self._ignored and path.suffix != ".so":  # an extension that was built in place
            return False
        if self._is_secret(path):
            return False
        size = path.stat().st_size
        if path.suffix not in _CODE:
            fits = size <= limits.SNAPSHOT_FILE_BYTES and self._bytes < self._max_bytes // 4
            if not (path.suffix in _SMALL_TEXT and fits) or path.is_symlink():
                return False
        self._bytes += size
        if self._bytes > self._max_bytes:
            raise TooLarge(
                f"with {path}, the project has over {self._max_bytes >> 20} MB of source, "
                "the limit for a code snapshot.\nStart from the project's own folder."
            )
        return True


def _names(folder: Path) -> list[str]:
    """A folder's entries. Of the dotfiles, only those such as `.env`, which code may look for."""
    with suppress(OSError):
        names = os.listdir(folder)  # noqa: PTH208 (no need of a million Path objects)
        return [name for name in names if name[0] != "." or _SECRET.fullmatch(name)]
    return []


def _entries(folder: Path) -> list[Path]:
    return [folder / name for name in sorted(_names(folder))]


def _is_crowded(names: list[str]) -> bool:
    return sum(not name.endswith((*_CODE, *_CONFIG)) for name in names) >= _CROWDED


def _is_package(folder: Path) -> bool:
    return os.path.exists(folder / "__init__.py")  # noqa: PTH110 (false if it cannot be read)


def _is_excluded(folder: Path, is_on_top: bool = False) -> bool:
    """Whether it holds results, a cache or an environment."""
    if _is_package(folder):
        return False
    if folder.name in _CACHES or (is_on_top and folder.name in _RESULTS):
        return True
    return any(os.path.lexists(folder / mark) for mark in (*_ENVIRONMENT, ".launcher"))
