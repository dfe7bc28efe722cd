"""The SLURM cluster plugin, and the loop that follows submitted jobs."""

import shutil
import time
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from launcher.base.errors import Failure, Postponed, Refusal, Unsupported, some
from launcher.base.notices import notice
from launcher.clusters import awaiting, liveness
from launcher.clusters.base import Cluster, JobEvents
from launcher.clusters.slurm import site
from launcher.clusters.slurm.request import Request
from launcher.records.plan import Plan
from launcher.records.reading import DamagedFile
from launcher.records.search import is_search
from launcher.reports.display import Display, command_for

if TYPE_CHECKING:
    from launcher.clusters.slurm.submission import Submission

_RETRY_SECONDS = 60
_READ_SECONDS, _READ_SECONDS_PER_JOB = 0.2, 0.01  # between looks at the records alone
_MAX_POLL_SECONDS = 30.0  # a whole site shares the controller


class Slurm(Request, Cluster):
    """Submits jobs to SLURM, and with `wait` follows them to their end."""

    runs_here = False
    is_elastic = True

    def __init__(self, wait: bool = False, **request: Any) -> None:
        self._from_variables = site.from_variables(request)
        super().__init__(**request | self._from_variables)
        self.wait = wait

    def implied(self) -> dict[str, Any]:
        return {f"cluster.{key}": value for key, value in self._from_variables.items()}

    def check(self, plan: Plan) -> None:
        self.check_settings()
        if set(plan.folder) & set("%\\\n:"):
            raise Refusal(
                f"SLURM cannot write to {plan.folder}: it reads % and \\ in a path as patterns, "
                "and a colon would split PYTHONPATH.\n"
                "Choose another hydra.run.dir or hydra.sweep.dir."
            )
        if plan.pack > 1 and (plan.settings.hardware.min_nodes or plan.nodes) < plan.nodes:
            raise Unsupported(
                "cluster.pack cannot run with hardware.min_nodes: the jobs of a pack could need "
                "different numbers of nodes.\nLeave one of the two out."
            )
        if not plan.settings.dry_run and not shutil.which("sbatch"):
            raise Refusal(
                f"{plan.choice('cluster')} needs SLURM's sbatch, which is not on this machine.\n"
                "Run it on a login node, or add dry_run=true to see the batch script."
            )
        if ignored := site.ignored_variables():
            notice(f"{some(ignored)} is not passed on to sbatch: the launcher sets that itself.")

    def awaited_jobs(self, plan: Plan) -> list[str]:
        after = plan.settings.cluster.after
        records = awaiting.unfinished_at_planning(after) if after else []
        if records and (is_search(Path(str(after))) or not all(r.is_submitted for r in records)):
            raise Refusal(
                f"cluster.after={after} has work that is not in SLURM's queue, so no job can "
                "depend on it.\nWait until it has completed."
            )
        # A pack fails if any of its runs does, so the job itself then looks at those that it needs.
        return sorted({f"after{'any' if each.pack else 'ok'}:{each.job_id}" for each in records})

    def hardware(self) -> str:
        if self.gpu_type or self.mem_per_gpu:
            return "cuda"
        try:
            nodes = site.nodes(self.partition, self.clusters())
        except Failure as error:
            raise Refusal(
                f"hardware=auto cannot tell whether the partition has GPUs: {error}.\n"
                "Say hardware=cuda or hardware=cpu, or try again."
            ) from None
        if not nodes:
            notice(
                f"hardware=auto knows no nodes of {self.partition or 'a default partition'}, so it "
                "asks for no GPU. For GPUs, say hardware=cuda."
            )
        return "cuda" if any(node.gpus for node in nodes) else "cpu"

    def check_resources(self, plan: Plan, devices_here: int | None) -> None:
        self.options(plan)

    def describe(self, plans: list[Plan], folder: Path) -> str:
        from launcher.clusters.slurm.submission import Submission

        return "\n".join(
            array.script() for array in Submission(_with_requests(plans), folder).pending
        )

    def launch(self, plans: list[Plan], folder: Path, display: Display, events: JobEvents) -> None:
        from launcher.clusters.slurm.submission import Submission

        # A search that is resumed may find some of its jobs still in the queue.
        earlier = [plan for plan in plans if events.at_once and plan.run.load().job_id]
        for plan in (plans := [plan for plan in plans if plan not in earlier]):
            events.starting(plan)
        submission = Submission(_with_requests(plans), folder)
        submitted = submission.begin(display, may_wait=self.wait)
        count = f"{len(plans) - len(submitted)} of {len(plans)} jobs"
        try:
            if self.wait:
                if submission.pending:
                    display.say(f"{count} are over the site's submit limit, and wait here for room")
                follow([*earlier, *submitted], folder, display, events, submission)
                return
        finally:
            submission.defer_remaining()
        display.say(f"follow it: {command_for('status', folder)}")
        display.say(f"           {command_for('logs -f', plans[0].run.path)}")
        if len(submitted) < len(plans):
            raise Postponed(
                f"{count} are over the site's submit limit. Once there is room: "
                f"{command_for('resume', folder)}\nWith cluster.wait=true, that submits each as "
                "soon as it can."
            )


def _with_requests(plans: list[Plan]) -> list[tuple[Plan, Request]]:
    return [(plan, plan.settings.cluster.build(Slurm)) for plan in plans]


def follow(
    plans: list[Plan],
    folder: Path,
    display: Display,
    events: JobEvents,
    submission: "Submission | None" = None,
) -> None:
    """Show submitted jobs until all have ended.

    With a `submission`, it also submits the jobs that were over the site's limit, and those that
    `events` adds. SLURM is asked ever more rarely, but a search sees a trial's end at once.
    """
    began = asked = tried = time.monotonic()
    ended: set[str] = set()  # the folders whose records have shown an end
    try:
        while plans or (submission and submission.pending):
            time.sleep(min(_MAX_POLL_SECONDS, _READ_SECONDS + _READ_SECONDS_PER_JOB * len(plans)))
            now, count = time.monotonic(), len(plans)
            watched = plans if events.at_once else []  # only a search has a next job to start
            before, ended = ended, {plan.folder for plan in watched if _shows_an_end(plan)}
            is_time = now > asked + min(_MAX_POLL_SECONDS, 0.5 + (now - began) / 60)
            if is_time or ended - before:
                plans, asked = _still_alive(plans, display, events), now
            if submission:
                for plan in (new := events.more_jobs()):
                    events.starting(plan)
                submission.add(_with_requests(new))
                # There may be room once one of these jobs has ended, or one of the user's others.
                has_room = len(plans) < count or (is_time and not plans)
                if new or has_room or now > tried + _RETRY_SECONDS:
                    plans, tried = plans + submission.submit_more(display), now
    except KeyboardInterrupt:
        display.say(f"the jobs go on; to end them: {command_for('cancel', folder)}")
        raise


def _shows_an_end(plan: Plan) -> bool:
    with suppress(DamagedFile):
        return not plan.run.load().is_active
    return False


def _still_alive(plans: list[Plan], display: Display, events: JobEvents) -> list[Plan]:
    seen = list(zip(plans, liveness.observe([plan.run for plan in plans]), strict=True))
    for plan, record in seen:
        display.show(plan.run, record, over=not record.alive)
        if not record.alive:
            events.ended(plan, record)
    return [plan for plan, record in seen if record.alive]
