"""The base class of clusters, and the events through which they report on their jobs."""

from pathlib import Path
from typing import Any

from launcher.records.plan import Plan
from launcher.records.record import Record
from launcher.reports.display import Display


class JobEvents:
    """Hooks that a cluster calls as its jobs start and end. The base class does nothing."""

    was_asked_to_stop = False  # by a signal to the command, even if its jobs then completed
    at_once: int | None = None  # if there are `more_jobs`, the most that are to run side by side

    def more_jobs(self) -> list[Plan]:
        """Further jobs, recorded as queued. A cluster that waits asks whenever it has room."""
        return []

    def starting(self, plan: Plan) -> None:
        """The job is about to be started or submitted."""

    def ended(self, plan: Plan, record: Record) -> None:
        """The job has ended while the command was waiting for it."""

    def dropped(self, plan: Plan) -> None:
        """The job was ended from outside before its turn came, so it was never started."""


class Cluster:
    """Starts the processes of jobs. The `cluster` config group chooses the subclass.

    The command builds it from the `cluster.*` keys. For each job it calls `check`, `implied` and
    `imposed`, then `hardware` and `check_resources`. It then calls `launch` once for all jobs, or
    `describe` in a dry run.
    """

    runs_here = True  # whether jobs run on the machine where the command was typed
    wait = True  # whether `launch` returns only once the jobs have ended
    is_elastic = False  # whether it can run a job on fewer nodes, down to `hardware.min_nodes`

    def check(self, plan: Plan) -> None:
        """Raise `Refusal` for invalid settings. This runs before torch is imported."""

    def implied(self) -> dict[str, Any]:
        """Values of `cluster.*` keys that come from the environment, such as SBATCH_ACCOUNT.

        They are given by dotted key, and stored with the run's config so that a resume keeps them.
        """
        return {}

    def imposed(self) -> dict[str, Any]:
        """Config values, by dotted key, that this launch forces. A resume does not keep them."""
        return {}

    def awaited_jobs(self, plan: Plan) -> list[str]:
        """The cluster's own dependencies that `cluster.after` stands for, if it has such."""
        return []

    def hardware(self) -> str | None:
        """The option that `hardware=auto` means on the cluster, such as "cuda".

        None stands for whatever this machine has.
        """
        return None

    def check_resources(self, plan: Plan, devices_here: int | None) -> None:
        """Raise `Refusal` if the job does not fit, now that its hardware is known.

        `devices_here` is this machine's count of devices. It is None if the job runs elsewhere, or
        if the hardware sets no limit.
        """

    def describe(self, plans: list[Plan], folder: Path) -> str:
        """The text that a dry run prints, such as the batch script that `launch` would submit."""
        return ""

    def launch(self, plans: list[Plan], folder: Path, display: Display, events: JobEvents) -> None:
        """Start the jobs, whose runs are already recorded as queued.

        `folder` is the sweep's, or the only run's. Call `events.starting` before each job. If
        `wait` is true, show progress on `display`, call `events.ended` after each job, start
        what `events.more_jobs` gives, and return once all have ended.
        """
        raise NotImplementedError
