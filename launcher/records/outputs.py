"""Claim a new output folder for a run or a sweep, and find existing ones for the commands."""

import itertools
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from launcher.base.errors import Refusal
from launcher.base.files import locked, write_json
from launcher.records.folder import RunFolder
from launcher.records.reading import read_stored
from launcher.records.record import FORMAT, Observed

_SWEEP = "sweep.json"
_RESULTS = ("run.json", _SWEEP, "metrics.jsonl", "checkpoints", "model.safetensors")


class Sweep(NamedTuple):
    """The contents of sweep.json."""

    jobs: list[str]  # their folders, relative to the sweep's
    grid: list[list[str]] | None = None  # for each key, an override for each of its values


@contextmanager
def claim(wanted: Path, *, may_rename: bool) -> Iterator[Path]:
    """Atomically reserve a folder that no other run has. Release it if it gets no results."""
    wanted = wanted.expanduser().absolute()
    new_parents = [parent for parent in wanted.parents if not parent.exists()]
    for number in itertools.count(1):
        folder = wanted if number == 1 else wanted.with_name(f"{wanted.name}-{number}")
        existed = folder.exists()
        if _try_claim(folder):
            break
        if not may_rename:
            raise Refusal(
                f"{folder} already holds a run, and a new one would overwrite its results.\n"
                f"Choose another folder, or continue it: python -m launcher resume {folder}"
            )
    try:
        yield folder
    finally:
        if not any((folder / name).exists() for name in _RESULTS):
            with suppress(OSError):
                for empty in (folder / ".launcher", *([] if existed else [folder, *new_parents])):
                    empty.rmdir()


def _try_claim(folder: Path) -> bool:
    if any((folder / name).exists() for name in _RESULTS):
        return False
    try:
        (folder / ".launcher").mkdir(parents=True)
    except FileExistsError:
        return False
    except OSError as error:
        raise Refusal(
            f"{folder} cannot be created: {error.strerror}.\n"
            "Choose another place with hydra.run.dir=DIR, or hydra.sweep.dir=DIR for a sweep."
        ) from None
    return True


def add_to_sweep(folder: Path, jobs: list[Path], grid: list[list[str]] | None = None) -> None:
    """List more jobs in a sweep's folder, where another command may be doing the same."""
    with locked(folder / ".launcher" / "sweep.lock", patience=60):
        before = read_sweep(folder) if is_sweep(folder) else Sweep([])
        names = dict.fromkeys([*before.jobs, *(str(job.relative_to(folder)) for job in jobs)])
        sweep = Sweep(list(names), before.grid if grid is None else grid)
        write_json(folder / _SWEEP, {"format": FORMAT, **sweep._asdict()})


def read_sweep(folder: Path) -> Sweep:
    def parse(contents: bytes) -> Sweep:
        values = json.loads(contents)
        return Sweep(list(map(os.fspath, values["jobs"])), values.get("grid"))

    fix = f"Restore it, or give the folder of one job, such as {folder / '0'}"
    return read_stored(folder / _SWEEP, parse, fix)


def is_sweep(folder: Path) -> bool:
    return os.path.isfile(f"{folder}/{_SWEEP}")  # noqa: PTH113 (for thousands of folders)


def is_run(folder: Path) -> bool:
    names = ("run.json", ".launcher/plan.json")
    return any(os.path.isfile(f"{folder}/{name}") for name in names)  # noqa: PTH113


def find(name: str | None) -> tuple[Path, list[RunFolder]]:
    """The folder called `name`, or the latest under outputs/, and the runs in it."""
    folder = Path(name).expanduser().absolute() if name else _latest()
    if is_sweep(folder):
        jobs = (folder / job for job in read_sweep(folder).jobs)
        if kept := [RunFolder(job) for job in jobs if is_run(job)]:
            return folder, kept
    if is_run(folder):
        return folder, [RunFolder(folder)]
    problem = "holds no run or sweep" if folder.is_dir() else "does not exist"
    raise Refusal(f"{folder} {problem}.\nGive the folder that was printed when the run started.")


def refuse_unreadable(records: list[Observed]) -> None:
    """Refuse if every record is damaged. Otherwise a damaged one is shown as one row of many."""
    if all(record.damaged for record in records):
        raise Refusal(records[0].error)


def _latest() -> Path:
    outputs = Path("outputs").absolute()
    days = sorted(outputs.glob("[0-9][0-9][0-9][0-9]-*"), reverse=True)
    found = [folder for folder in outputs.glob("*") if _holds_results(folder)]
    for day in days:
        if runs := [folder for folder in day.glob("*") if _holds_results(folder)]:
            found += runs
            break
    if not found:
        raise Refusal(f"there is no run under {outputs}.\nGive the folder of a run or a sweep.")
    return max(found, key=_started)


def _holds_results(folder: Path) -> bool:
    return is_sweep(folder) or is_run(folder)


def _started(folder: Path) -> tuple[float, str]:
    # These two are written when a job is planned, and not as it goes on.
    marker = folder / (_SWEEP if is_sweep(folder) else ".launcher/plan.json")
    return (marker if marker.exists() else folder).stat().st_mtime, folder.name
