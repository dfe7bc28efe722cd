"""Packages that were installed with `pip install -e`, and so change as their source is edited."""

import importlib.metadata
import importlib.util
import json
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote, urlparse

from launcher.clusters.snapshot.contents import is_in_environment


@dataclass(frozen=True)
class Editable:
    """One editable install: its root folder, and the top-level modules that it provides."""

    root: Path
    modules: dict[str, Path]  # each top-level name, with its file or folder

    @property
    def parents(self) -> list[Path]:
        """The folders from which its modules are imported under their own names."""
        own = (path for name, path in self.modules.items() if _module_name(path) == name)
        return list(dict.fromkeys(path.parent for path in own if path != self.root))

    def hidden(self) -> set[Path]:
        """Files beside its modules that would shadow another module if they were snapshotted."""
        neighbours = (path for parent in self.parents for path in parent.iterdir())
        return {p for p in neighbours if (found := _places(_module_name(p))) and p not in found}


def find_editables(besides: list[Path]) -> list[Editable]:
    """The editable installs that have a module outside the folders `besides`."""
    found = {}
    for distribution in importlib.metadata.distributions():
        origin = json.loads(distribution.read_text("direct_url.json") or "{}")
        if not origin.get("dir_info", {}).get("editable") or distribution.name == "launcher":
            continue
        root = Path(unquote(urlparse(origin["url"]).path))
        # An install either puts its folders on the path, or lists its names for an import hook.
        names = set((distribution.read_text("top_level.txt") or "").split())
        for entry in map(Path, sys.path):
            if entry.is_relative_to(root) and entry.is_dir() and not is_in_environment(entry):
                names.update(map(_module_name, entry.iterdir()))
        modules = {
            name: path
            for name in sorted(names)
            for path in _places(name)
            if path.is_relative_to(root) and path.parent not in besides
            if not is_in_environment(path)
        }
        if modules:
            found[root] = Editable(root, modules)
    return list(found.values())


def _module_name(path: Path) -> str:
    return path.name.partition(".")[0] if path.suffix in (".py", ".so") else path.name


def _places(name: str) -> list[Path]:
    """Where importing a top-level name would find it. Nothing is imported."""
    with suppress(ImportError, ValueError):
        if spec := name.isidentifier() and importlib.util.find_spec(name):
            return [Path(place) for place in spec.submodule_search_locations or [spec.origin or ""]]
    return []
