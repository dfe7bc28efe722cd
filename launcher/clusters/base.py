from pathlib import Path
from typing import Any

from launcher.reports.display import Display
from launcher.runs.plan import Plan
from launcher.runs.record import Record


class JobEvents:
    """What a cluster tells the command as it launches jobs. The base class ignores it."""

    was_asked_to_stop = False  # by a signal to the command, even if its jobs then completed

    def starting(self, plan: Plan) -> None:
        """The job is about to be started or submitted."""

    def ended(self, plan: Plan, record: Record) -> None:
        """The job has ended while the command was waiting for it."""


class Cluster:
    """Where a job's processes come from."""

    runs_here = True  # on the machine where the command was typed
    wait = True  # whether `launch` returns only once the jobs have ended

    def check(self, plan: Plan) -> None:
        """Refuse settings that are wrong in themselves."""

    def implied(self) -> dict[str, Any]:
        """The `cluster.*` values that come from the environment, which a resume must keep."""
        return {}

    def imposed(self) -> dict[str, Any]:
        """Values, by their dotted keys, that hold for this launch alone."""
        return {}

    def hardware(self) -> str | None:
        """What hardware=auto means there; None, if it is what this machine has."""
        return None

    def check_resources(self, plan: Plan, devices_here: int | None) -> None:
        """Refuse what does not fit, now that the hardware is known."""

    def describe(self, plans: list[Plan], folder: Path) -> str:
        """What `launch` would submit, for a dry run."""
        return ""

    def launch(self, plans: list[Plan], folder: Path, display: Display, events: JobEvents) -> None:
        """Start the queued runs of `folder`, which is a sweep or the only run."""
        raise NotImplementedError
