"""packages.txt in a run's folder: what was installed when it trained, as `pip freeze` lists it."""

import os
import platform
import re
import sys
from contextlib import suppress

from launcher.base.files import write_text
from launcher.base.shipped import VERSION
from launcher.records.folder import RunFolder
from launcher.records.record import Record

Versions = dict[str, str]
_NAME = "packages.txt"
_METADATA = re.compile(r"([^-]+)-([^-]+)(-py.*)?\.(dist|egg)-info")


def installed_packages() -> Versions:
    """By the names of their metadata folders, since parsing hundreds would delay every run."""
    found: Versions = {}
    for entry in sys.path:
        with suppress(OSError):
            for match in filter(None, map(_METADATA.fullmatch, os.listdir(entry or "."))):  # noqa: PTH208
                found.setdefault(re.sub(r"[_.]+", "-", match[1]).lower(), match[2])
    found.pop("launcher", None)  # the record has the version of the one that has really run
    return dict(sorted(found.items()))


def save_packages(run: RunFolder) -> None:
    lines = (f"{name}=={version}\n" for name, version in installed_packages().items())
    write_text(run.path / _NAME, "".join(lines))


def versions_here() -> Versions:
    return {"launcher": VERSION, "python": platform.python_version(), **installed_packages()}


def versions_of(run: RunFolder, record: Record) -> Versions:
    """A run of release 0.2 or earlier knows only the few in its record."""
    lines = (run.path / _NAME).read_text().split() if has_package_list(run) else []
    return record.versions | {n: v for n, _, v in (line.partition("==") for line in lines)}


def has_package_list(run: RunFolder) -> bool:
    return (run.path / _NAME).is_file()


def changed_versions(one: Versions, other: Versions, *, are_whole: bool) -> list[str]:
    """The names that differ. Absence counts only if both lists `are_whole`."""
    names = dict.fromkeys([*one, *other]) if are_whole else [n for n in one if n in other]
    return [name for name in names if one.get(name) != other.get(name)]
