"""The stored state of a hyperparameter search, so that `cancel` and `resume` can act on it."""

import json
import sys
from dataclasses import asdict, dataclass, field
from pathlib import Path

from launcher.base.errors import labelled, too_new
from launcher.base.files import is_locked, write_json
from launcher.records.migrations import migrated_search
from launcher.records.reading import DamagedFile, read_stored

FORMAT = 3


@dataclass
class SearchRecord:
    """The contents of .launcher/search.json. Only the command that runs the search writes it."""

    overrides: list[str]  # as they were typed
    config_name: str
    config_dir: str | None
    snapshot: str | None  # relative to the search's folder
    later: list[str] = field(default_factory=list)  # the overrides of resumes
    trials: list[list[str]] = field(default_factory=list)  # what the sweeper has proposed
    averages_seeds: bool = True  # whether a list of seeds is for every trial, and is not searched
    total: int | None = None  # how many trials the sweeper will propose, if known
    owner: str | None = None  # the lock file of the command that runs the search
    is_detached: bool = False  # whether that has left the terminal, and prints to a log
    exit_status: int | None = None  # of that command, once it has ended in good order

    def save(self, folder: Path) -> None:
        write_json(_record(folder), {"format": FORMAT, **asdict(self)})

    def is_running(self, folder: Path) -> bool:
        """Whether a command is running the search. Without file locks, `owner` is trusted."""
        return self.owner is not None and is_locked(folder / self.owner) is not False


def read_search(folder: Path) -> SearchRecord | None:
    """Return the folder's search, or None if it holds none."""

    def parse(contents: bytes) -> SearchRecord:
        values = json.loads(contents)
        if (version := values.pop("format")) > FORMAT:
            raise too_new(_record(folder), version, FORMAT)
        return SearchRecord(**migrated_search(values, version))

    fix = "Restore it, or delete it to keep the trials so far as a plain sweep."
    return read_stored(_record(folder), parse, fix) if is_search(folder) else None


def is_search(folder: Path) -> bool:
    return _record(folder).exists()


def readable_search(folder: Path) -> SearchRecord | None:
    """Like `read_search`, but only warn about damage, for commands that need just the trials."""
    try:
        return read_search(folder)
    except DamagedFile as error:
        print(labelled("warning", error), file=sys.stderr)
        return None


def cancel_mark(folder: Path) -> Path:
    """While this file exists, the search starts no further trial."""
    return folder / ".launcher" / "search-cancelled"


def _record(folder: Path) -> Path:
    return folder / ".launcher" / "search.json"
