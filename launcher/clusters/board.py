"""The files through which the supervisors of one attempt agree on what to do after a fault.

Nothing else can be relied on then: the rendezvous store ends with rank 0. Folders are listed
before a file in them is read, since NFS caches a failed lookup.
"""

import json
import shutil
from contextlib import suppress
from pathlib import Path

from launcher.base.files import read_bytes, write_json
from launcher.clusters.diagnosis import RankReport
from launcher.distributed.status import Fault
from launcher.records.folder import RunFolder

_DECISION, _BUSY = "decision.json", "busy"


class Board:
    """A folder that exists once any supervisor of `attempt` has seen a fault."""

    def __init__(self, run: RunFolder, attempt: str) -> None:
        self._folder = run.private / "faults" / attempt
        self._reports: dict[Path, list[RankReport]] = {}

    @classmethod
    def clear(cls, run: RunFolder) -> list[RankReport]:
        """Remove all boards. Returns the reports of a fault that no leader has dealt with."""
        parent = run.private / "faults"
        boards = [cls(run, folder.name) for folder in parent.glob("*")]
        reports = next((b.reports() for b in boards if b.decision() in (None, "stop")), [])
        shutil.rmtree(parent, ignore_errors=True)
        return reports

    def prepare(self) -> None:
        with suppress(OSError):
            self._folder.parent.mkdir(exist_ok=True)

    def is_raised(self) -> bool:
        with suppress(OSError):
            return self._folder in self._folder.parent.iterdir()
        return False

    def touch(self) -> None:
        """Raise the alarm, and show that this supervisor is still at work."""
        with suppress(OSError):
            self._folder.mkdir(parents=True, exist_ok=True)
            (self._folder / _BUSY).touch()

    def activity(self) -> object:
        """A value that changes whenever a supervisor has touched the board or posted to it."""
        with suppress(OSError), (self._folder / _BUSY).open("rb") as file:  # opening refreshes it
            return len(self._files()), Path(file.name).stat().st_mtime_ns
        return None

    def post(self, reports: list[RankReport]) -> None:
        with suppress(OSError):  # then this node counts as lost
            write_json(self._folder / f"rank-{reports[0].rank}.json", reports)

    def reports(self) -> list[RankReport]:
        for path in self._files():
            if path.name.startswith("rank-") and path not in self._reports:
                rows = (RankReport(*row) for row in json.loads(read_bytes(path)))
                self._reports[path] = [r._replace(fault=r.fault and Fault(*r.fault)) for r in rows]
        return sorted(report for each in self._reports.values() for report in each)

    def decide(self, decision: str) -> None:
        """Publish the leader's decision. All have read those of earlier attempts by now."""
        for earlier in set(self._folder.parent.glob("*")) - {self._folder}:
            shutil.rmtree(earlier, ignore_errors=True)
        with suppress(OSError):
            write_json(self._folder / _DECISION, decision)

    def decision(self) -> str | None:
        path = self._folder / _DECISION
        return json.loads(read_bytes(path)) if path in self._files() else None

    def _files(self) -> list[Path]:
        return list(self._folder.glob("*"))
