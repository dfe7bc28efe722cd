"""`Study`: the runs under some folders, which `runs`, `status` and `report` show together."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from launcher.base.errors import Refusal, some
from launcher.records.folder import RunFolder
from launcher.records.outputs import find, is_run, is_sweep
from launcher.records.reading import DamagedFile

_CHECKUPS = ("verify", "doctor")  # in outputs/: their jobs test a recipe or a machine


@dataclass(frozen=True)
class Study:
    """Some runs, and the nearest folder that holds them all."""

    folder: Path
    runs: list[RunFolder]
    launches: list[Path]  # for each run, the folder of its sweep, or else its own

    @classmethod
    def of(cls, name: str | None) -> "Study":
        """One run or one sweep, by default the latest."""
        folder, runs = find(name)
        runs += _renamed_jobs(folder, runs) if is_sweep(folder) else []
        return cls(folder, runs, [folder] * len(runs))

    @classmethod
    def under(cls, names: Sequence[str]) -> "Study":
        """Every run in or below these folders, each once. There may be none."""
        roots = [Path(os.path.normpath(Path(name).expanduser().absolute())) for name in names]
        found: dict[str, tuple[RunFolder, Path]] = {}
        for root in roots:
            if not root.is_dir():
                raise Refusal(f"{root} does not exist.\nGive a run, a sweep or a folder of them.")
            for real, run, launch in _runs_under(root, str(root.resolve()), set()):
                found.setdefault(real, (run, launch))
        pairs = found.values()
        folder = Path(os.path.commonpath(roots))
        return cls(folder, [run for run, _ in pairs], [launch for _, launch in pairs])

    @classmethod
    def in_outputs(cls) -> "Study":
        outputs = Path("outputs").absolute()
        return cls.under([str(outputs)]) if outputs.is_dir() else cls(outputs, [], [])

    @classmethod
    def named(cls, names: Sequence[str]) -> "Study":
        """What a command's folders stand for: the runs under them, or the latest run or sweep."""
        if not names or (len(names) == 1 and is_sweep(Path(names[0]))):
            return cls.of(names[0] if names else None)
        if not (study := cls.under(names)).runs:
            raise Refusal(
                f"{some(names)} holds no run or sweep.\n"
                "Give the folder that was printed when the run started."
            )
        return study

    @cached_property
    def names(self) -> list[str]:
        """Each run's folder, relative to the study's."""
        prefix = len(str(self.folder).rstrip("/")) + 1
        return [str(run.path)[prefix:] or self.folder.name for run in self.runs]

    @property
    def is_one_launch(self) -> bool:
        return len(set(self.launches)) == 1

    @property
    def is_one_run(self) -> bool:
        return [run.path for run in self.runs[:2]] == [self.folder]


def _runs_under(folder: Path, real: str, seen: set[str]) -> Iterator[tuple[str, RunFolder, Path]]:
    """Each run's real path, folder and launch. `real` is that of `folder`, with links resolved.

    It does not look inside a run or a sweep, where there are only checkpoints and evaluations.
    """
    if real in seen:
        return
    seen.add(real)
    if is_run(folder):
        yield real, RunFolder(folder), folder
        return
    if is_sweep(folder):
        try:
            jobs = find(str(folder))[1]
        except DamagedFile:
            pass  # its jobs are found as runs of their own
        except Refusal:  # they have all been deleted
            return
        else:
            jobs, start = jobs + _renamed_jobs(folder, jobs), len(str(folder))
            yield from ((real + str(job.path)[start:], job, folder) for job in jobs)
            return
    for entry in _subfolders(folder):
        path = folder / entry.name
        inner = str(path.resolve()) if entry.is_symlink() else f"{real}/{entry.name}"
        yield from _runs_under(path, inner, seen)


def _renamed_jobs(sweep: Path, listed: list[RunFolder]) -> list[RunFolder]:
    """The runs in a sweep's folder that it does not list. A link to a job is not another."""
    names = {job.path.name for job in listed}
    others = (e for e in _subfolders(sweep) if e.name not in names and not e.is_symlink())
    return [RunFolder(sweep / entry.name) for entry in others if is_run(sweep / entry.name)]


def _subfolders(folder: Path) -> list[os.DirEntry[str]]:
    """In natural order, with links last, so that a run is listed under its own name."""
    skipped = _CHECKUPS if folder.name == "outputs" else ()
    with suppress(OSError), os.scandir(folder) as entries:
        kept = [e for e in entries if e.name[0] != "." and e.name not in skipped and e.is_dir()]
        return sorted(kept, key=lambda entry: (entry.is_symlink(), _natural(entry.name)))
    return []


def _natural(name: str) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), name)
