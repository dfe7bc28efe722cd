"""The log of races and of the host's waits: a file for each process in the folder SIMCUDA_LOG.

Waits are logged only while SIMCUDA_WAITS is set. Without a folder, the log goes to stderr.
"""

import json
import os
import sys
import traceback
from pathlib import Path
from typing import NamedTuple

_HERE = str(Path(__file__).parent)


class Report(NamedTuple):
    kind: str  # "race" or "wait"
    what: str
    rank: int
    stack: list[str]  # innermost first; empty on autograd's thread, unless that is in a hook

    def __str__(self) -> str:
        return "\n  ".join([f"{self.kind} on rank {self.rank}: {self.what}", *self.stack])


def write(kind: str, what: str) -> None:
    if kind == "wait" and not os.environ.get("SIMCUDA_WAITS"):
        return
    stack = [
        f"{frame.f_globals.get('__name__')}:{line} in {frame.f_code.co_name}"
        for frame, line in traceback.walk_stack(sys._getframe())
        if not frame.f_code.co_filename.startswith(_HERE)
    ]
    report = Report(kind, what, int(os.environ.get("RANK", 0)), stack)
    if folder := os.environ.get("SIMCUDA_LOG"):
        Path(folder).mkdir(parents=True, exist_ok=True)
        with Path(folder, f"{os.getpid()}.jsonl").open("a") as file:
            print(json.dumps(report), file=file)
    else:
        print(report, file=sys.stderr)


def read(folder: Path, kind: str) -> list[Report]:
    lines = (line for path in folder.glob("*.jsonl") for line in path.read_text().splitlines())
    return [report for line in lines if (report := Report(*json.loads(line))).kind == kind]
