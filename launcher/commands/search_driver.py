"""Keep a cluster supplied with a search's trials, until all have ended or the search is stopped."""

import math
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from statistics import fmean, stdev

import yaml

from launcher.base.errors import Exit, Failure, Refusal
from launcher.base.files import locked, write_text
from launcher.clusters import awaiting, liveness
from launcher.clusters.base import Cluster, JobEvents
from launcher.clusters.slurm.cluster import follow
from launcher.commands.exits import exit_status_of
from launcher.commands.hydra_callbacks import HydraCallbacks
from launcher.commands.launch import enqueue, report_results
from launcher.commands.sweep import job_number
from launcher.commands.trials import Trials
from launcher.records.plan import Plan
from launcher.records.record import Headline, Record
from launcher.records.search import cancel_mark
from launcher.reports import table
from launcher.reports.display import Display, command_for, shown_path
from launcher.search.space import value_of

_PACKS_AT_ONCE = 2  # on SLURM, unless hydra.sweeper.n_jobs is set


class _Halt(Exception):
    """Leaves a cluster's loop while submitted jobs are still running."""


def _has_not_accepted(plan: Plan) -> bool:
    """A refusal clears the overrides too, and may be on disk before the cluster reports it."""
    record = plan.run.load()
    return bool(record.pending_overrides) or _has_refused_overrides(plan, record)


def _has_refused_overrides(plan: Plan, record: Record) -> bool:
    """The record gets them as training begins. A later refusal is about something else."""
    return bool(record.refused) and record.overrides != plan.overrides


class SearchDriver(JobEvents):
    """The cluster calls it as jobs end, and asks it for more. `first` is any of the search's plans.

    An error in here ends the search only once the running jobs have ended.
    """

    def __init__(
        self, trials: Trials, folder: Path, cluster: Cluster, callbacks: HydraCallbacks, first: Plan
    ) -> None:
        self._trials, self._folder, self._cluster, self._callbacks = (
            trials,
            folder,
            cluster,
            callbacks,
        )
        self._pack, self._cluster_class = first.pack, first.settings.cluster.locate()
        parallel, asked = first.settings.cluster.parallel, trials.sweeper.n_jobs
        self._width = asked or self._pack * (
            (parallel or 1) if cluster.runs_here else _PACKS_AT_ONCE
        )
        # Unless told how much this machine takes, a trial's seeds do not run side by side.
        self.at_once = self._width * (trials.seeds if parallel or self._pack > 1 else 1)
        self._display = Display({})
        self._on_probation: list[Plan] = []  # resumed with overrides that they may yet refuse
        self._error: Exception | None = None
        self._is_stopped = False
        self.later_before = trials.record.later  # restored if a trial refuses a resume's overrides

    def run(
        self, plans: list[Plan], running: list[Plan], on_ready: Callable[[], None] = lambda: None
    ) -> int:
        """Start `plans`, take over those still `running`, and go on. Returns the exit status."""
        record, folder = self._trials.record, self._folder
        with ExitStack() as stack:
            try:
                stack.enter_context(locked(folder / ".launcher" / "search.lock", patience=0))
            except TimeoutError:
                raise Refusal(
                    f"{shown_path(folder)} has just been resumed by another command."
                ) from None
            self._owner = stack.enter_context(liveness.ownership(folder))
            record.owner, record.exit_status = str(self._owner.relative_to(folder)), None
            record.save(folder)
            on_ready()
            record.exit_status = status = int(exit_status_of(lambda: self._drive(plans, running)))
            record.save(folder)
        return status

    def _drive(self, plans: list[Plan], running: list[Plan]) -> Exit:
        folder, display, cluster = self._folder, self._display, self._cluster
        with self._callbacks.around(multirun=True):
            with closing(display), suppress(_Halt):
                display.introduce([Headline(**plan.headline()) for plan in plans])
                self._display.labels |= {
                    plan.run.path: self._trials.label(plan) for plan in running
                }
                self._on_probation = [p for p in plans if p.resumed and p.resumed.overrides]
                plans = self._enqueue(plans)
                display.say(f"folder: {shown_path(folder)}")
                if cluster.runs_here:  # those run elsewhere, or under a command of their own
                    follow(running, folder, display, self)
                    plans = awaiting.wait_here(plans or self.more_jobs(), display)
                else:
                    plans = [*running, *plans, *self._propose(beside=len(plans))]
                if plans:
                    cluster.wait = True
                    cluster.launch(plans, folder, display, self)
            return self._report()

    def _enqueue(self, plans: list[Plan]) -> list[Plan]:
        self._trials.record.save(self._folder)  # first, so that no folder lacks its trial
        self._display.labels |= {plan.run.path: self._trials.label(plan) for plan in plans}
        plans = list(map(self._trials.as_trial, plans))
        return plans and enqueue(plans, self._folder, self._owner, self._display)

    def more_jobs(self) -> list[Plan]:
        return self._propose(beside=0)

    def _propose(self, beside: int) -> list[Plan]:
        """The jobs of new trials, which are to be submitted `beside` so many others."""
        if cancel_mark(self._folder).exists():
            self._is_stopped = True
            if not self._cluster.runs_here:
                raise _Halt
        plans: list[Plan] = []
        try:
            while self._wants_trial(beside + len(plans)):
                plans += self._trials.propose()
            if any(plan.settings.cluster.locate() is not self._cluster_class for plan in plans):
                raise Refusal("a search cannot mix clusters.\nRun one search for each.")
            return plans and self._enqueue(plans)
        except Exception as error:
            self._error = error
            return []

    def _wants_trial(self, planned: int) -> bool:
        """Whether to propose another trial, with so many jobs planned in this turn."""
        trials = self._trials
        room = self._width - len(trials.unfinished)
        if self._is_stopped or self._error or trials.are_all_proposed or room <= 0:
            return False
        self._on_probation = list(filter(_has_not_accepted, self._on_probation))
        if self._on_probation:
            return False
        if self._cluster.runs_here:  # it asks when a slot is free, and later trials know more
            return not planned
        # Jobs that are submitted apart cannot share an allocation.
        left = trials.sampler.total - len(trials.record.trials)
        return bool(planned) or room >= min(math.ceil(self._pack / trials.seeds), self._width, left)

    def starting(self, plan: Plan) -> None:
        self._callbacks.starting(plan)

    def ended(self, plan: Plan, record: Record) -> None:
        self._callbacks.ended(plan, record)
        is_on_probation = any(each.folder == plan.folder for each in self._on_probation)
        if is_on_probation and _has_refused_overrides(plan, record):
            assert plan.resumed
            self._trials.record.later = self.later_before
            own = " ".join(plan.resumed.overrides)
            self._error = Refusal(f"a trial has refused {own}, so the search goes no further.")
        self._end_job(plan, record)

    def dropped(self, plan: Plan) -> None:
        self._end_job(plan, plan.run.load())

    def _end_job(self, plan: Plan, record: Record) -> None:
        self._on_probation = [each for each in self._on_probation if each.folder != plan.folder]
        # `cancel` on one trial's folder ends only that trial. `scancel` may be meant for all.
        self._is_stopped |= record.state in ("stopped", "cancelled") and not record.cancel_requested
        try:
            if self._trials.end_job(job_number(plan), is_pruned=record.state == "pruned"):
                self._export()
        except (Failure, OSError) as error:
            self._error = error

    def _export(self) -> None:
        if self._trials.sweeper.storage:
            try:
                self._trials.sampler.export(str(self._folder), self._trials.objective.direction)
            except Exception as error:
                cause = f"{type(error).__name__}: {error}".partition("\n")[0]
                self._display.notices([f"warning: hydra.sweeper.storage lacks trials ({cause})."])

    def _report(self) -> Exit:
        trials, folder = self._trials, self._folder
        self._export()
        status = report_results(folder)
        if self._error:
            raise self._error
        seen = trials.observe()
        results = {n: v for n in range(len(trials.record.trials)) if (v := trials.values(n, seen))}
        if results:
            best = min(results, key=lambda trial: trials.cost(results[trial]))
            self._announce(best, results[best])
        is_whole = trials.are_all_proposed and not trials.unfinished
        is_stopped = self._is_stopped or self.was_asked_to_stop or not is_whole
        if is_stopped and status != Exit.STOPPED:
            print(f"continue: {command_for('resume', folder)}")
        return Exit.STOPPED if is_stopped else Exit.OK if results else Exit.FAILED

    def _announce(self, best: int, values: list[float]) -> None:
        trials, mean = self._trials, fmean(values)
        searched = [
            each.lstrip("+") for each in trials.space.searched_in(trials.record.trials[best])
        ]
        params = {
            key: value_of(text) for key, _, text in (each.partition("=") for each in searched)
        }
        results = {"name": "optuna", "best_params": params, "best_value": mean}
        write_text(
            self._folder / "optimization_results.yaml", yaml.safe_dump(results, sort_keys=False)
        )
        jobs = " ".join(trials.runs[job].path.name for job in trials.jobs_of(best))
        value = table.with_spread(mean, stdev(values) if values[1:] else None)
        parts = [
            f"best: job{'s' * (len(values) > 1)} {jobs}",
            f"{trials.objective.monitor} {value}",
        ]
        print(table.printable(", ".join(filter(None, [*parts, " ".join(searched)]))))
