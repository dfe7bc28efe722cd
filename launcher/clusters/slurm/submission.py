"""Group plans into job arrays, and submit as many as the site has room for."""

import shutil
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from launcher.base.errors import Failure, Refusal
from launcher.base.files import describe_disk_error
from launcher.clusters import liveness
from launcher.clusters.slurm import queue, site
from launcher.clusters.slurm.array import Array, NoAnswer, OverSubmitLimit
from launcher.clusters.slurm.request import Request
from launcher.clusters.snapshot import ProjectCode, next_snapshot, renew_launcher
from launcher.records.code import import_paths
from launcher.records.plan import Plan
from launcher.records.stored import save_plan
from launcher.reports.display import Display, command_for

T = TypeVar("T")
_THROTTLED_IN_PARTS = (
    "the submit limit divides the sweep, and cluster.array_throttle holds for each part alone."
)


class Submission:
    """Submits one command's jobs as arrays. `pending` has those not yet submitted."""

    def __init__(self, jobs: list[tuple[Plan, Request]], folder: Path) -> None:
        self._plans, self._folder = [plan for plan, _ in jobs], folder
        self._snapshot = next_snapshot(folder)  # for the jobs that do not have one already
        needs_snapshot = not all(plan.snapshot for plan in self._plans)
        self._project = ProjectCode(Path(self._plans[0].cwd)) if needs_snapshot else None
        self.pending: list[Array] = []
        self.add(jobs)

    def add(self, jobs: list[tuple[Plan, Request]]) -> None:
        """After `begin`, the jobs must have their snapshot."""
        alike = defaultdict(list)
        for plan, request in jobs:
            where = plan.cwd, plan.snapshot, plan.node_counts, plan.pack
            options = request.options(plan, plan.pack)
            if plan.pack > 1:  # by default it is the recipe's, and several may share a pack
                del options["job_name"]
            alike[repr((request, options, where))].append((plan, request))
        for group in alike.values():
            request, plans = group[0][1], [plan for plan, _ in group]
            limit, paths = site.array_limit(request.clusters()), self._import_paths(plans[0])
            self.pending += [
                Array(packs, request, self._folder / "slurm", paths)
                for packs in _chunks(_chunks(plans, plans[0].pack), limit)
            ]

    def _import_paths(self, plan: Plan) -> list[Path]:
        if plan.snapshot:
            return import_paths(Path(plan.snapshot))
        assert self._project
        return import_paths(self._snapshot, self._project.import_roots)

    def begin(self, display: Display, *, may_wait: bool) -> list[Plan]:
        """Take the snapshot, and submit what fits. If one job is refused, all are cancelled."""
        try:
            for kept in {plan.snapshot for plan in self._plans if plan.snapshot}:
                renew_launcher(Path(kept))
            if self._project:
                display.notices(self._project.take_snapshot(self._snapshot))
            submitted, full = self._submit(display)
            if full and not (submitted or may_wait):
                resume = command_for("resume", self._folder)
                raise Refusal(f"{full}\nOnce more of your jobs have ended: {resume}")
        except NoAnswer:
            raise
        except BaseException as error:
            self._roll_back(error)
            raise
        return submitted

    def submit_more(self, display: Display) -> list[Plan]:
        """Submit the pending jobs that fit now."""
        self.pending = [array for array in map(Array.still_queued, self.pending) if array.packs]
        return self._submit(display)[0]

    def defer_remaining(self, reason: str = "over the site's submit limit") -> None:
        """Record what is not submitted as stopped. `resume` runs it from the same snapshot."""
        for plan in (plan for array in self.pending for plan in array.plans):
            save_plan(replace(plan, snapshot=plan.snapshot or str(self._snapshot)))
            plan.run.end("stopped", reason=f"not submitted: {reason}")
        self.pending = []

    def _submit(self, display: Display) -> tuple[list[Plan], OverSubmitLimit | None]:
        """The site does not say how much room there is, so an array is halved until it fits."""
        submitted: list[Plan] = []
        while self.pending:
            array = self.pending[0]
            try:
                array.submit()
            except OverSubmitLimit as full:
                if len(array.packs) == 1:
                    return submitted, full
                self.pending[:1] = array.halves()
                if array.request.array_throttle:
                    display.notices([_THROTTLED_IN_PARTS])
                continue
            except NoAnswer as error:
                for plan in self.pending.pop(0).plans:
                    with plan.run.editing() as record:
                        if not record.job_id:  # which a job that has started fills in
                            record.state, record.error = "failed", str(error)
                self.defer_remaining("sbatch got no answer")
                raise
            submitted += self.pending.pop(0).plans
            first, last = (array.plans[end].run.load().job_id for end in (0, -1))
            display.say(
                f"submitted job {first}" if first == last else f"submitted jobs {first} to {last}"
            )
        return submitted, None

    def _roll_back(self, error: BaseException) -> None:
        submitted = liveness.job_ids(plan.run.load() for plan in self._plans)
        for cluster, ids in submitted.items():
            with suppress(Failure):  # a job that does start finds that it is no longer wanted
                queue.cancel(ids, cluster)
        if self._project and not submitted:
            shutil.rmtree(self._snapshot, ignore_errors=True)
        message = describe_disk_error(error) or str(error) or "the submission was interrupted."
        for plan in self._plans:
            plan.fail(refused=True, error=message, submission=None)


def _chunks(items: list[T], size: int) -> list[list[T]]:
    return [items[start : start + size] for start in range(0, len(items), size)]
