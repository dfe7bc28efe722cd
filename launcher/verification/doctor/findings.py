"""doctor.json: the results that the doctor's job writes and the command shows. No torch here."""

import json
from pathlib import Path
from typing import Literal, NamedTuple

from launcher.base.files import read_bytes, write_json

WARNING = "warning signal"  # the name of the check of SLURM's time-limit signal
Word = Literal["ok", "FAILED", "not tested", "begun"]


class CheckResult(NamedTuple):
    """The outcome of one of `doctor`'s checks. If it is left at `begun`, the job died in it."""

    word: Word
    detail: str = ""
    fix: str = ""


def write_findings(folder: Path, findings: dict[str, CheckResult]) -> None:
    write_json(folder / "doctor.json", findings)


def read_findings(folder: Path) -> dict[str, CheckResult]:
    path = folder / "doctor.json"
    stored = json.loads(read_bytes(path)) if path.exists() else {}
    return {name: CheckResult(*values) for name, values in stored.items()}
