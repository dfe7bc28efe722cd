"""A search's trials: plan the jobs of each, and tell the sampler how it has ended."""

import os
import statistics
from dataclasses import replace
from pathlib import Path

from launcher.base.errors import Failure, Refusal, Unsupported, labelled
from launcher.clusters import liveness
from launcher.commands.sweep import SweepJobs, job_number
from launcher.config.planning import checked_plan, draft_plan
from launcher.config.resumption import merge_overrides
from launcher.records.folder import RunFolder
from launcher.records.plan import Plan, Pruning
from launcher.records.pruning import FOLLOWS_LEADER, published_costs
from launcher.records.record import Observed
from launcher.records.search import SearchRecord
from launcher.records.settings import TrainSettings
from launcher.records.stored import load_plan
from launcher.search import OptunaSweeper
from launcher.search.sampler import Outcome, Sampler, is_grid
from launcher.search.space import Space


class Trials:
    """Plans the jobs of trials, and keeps the sampler up to date. It starts nothing.

    A trial has one job for each of its seeds, and their numbers follow one another.
    """

    def __init__(
        self,
        record: SearchRecord,
        jobs: SweepJobs,
        sweeper: OptunaSweeper,
        runs: list[RunFolder],
    ) -> None:
        self.record, self.sweeper, self._jobs = record, sweeper, jobs
        self.space = Space.of(
            jobs.swept(),
            jobs.composer.loader,
            is_grid=is_grid(sweeper),
            averages=record.averages_seeds,
        )
        self.sampler = Sampler(sweeper, self.space)
        self.seeds = len(self.space.seeds) or 1
        self.runs = {job_number(load_plan(run.path)): run for run in runs}  # by job
        # The first job's, which `checkpoint.load` or a searched option may have chosen.
        self._objective = load_plan(runs[0].path).train if runs else None
        self.unfinished: dict[int, set[int]] = {}  # the jobs of each trial that is under way
        self.later: list[str] = []  # the overrides of resumes, for every trial
        record.total = self.sampler.total

    @property
    def are_all_proposed(self) -> bool:
        return len(self.record.trials) >= self.sampler.total

    @property
    def objective(self) -> TrainSettings:
        """It has `train.monitor` and its direction."""
        assert self._objective
        return self._objective

    def jobs_of(self, trial: int) -> range:
        return range(trial * self.seeds, (trial + 1) * self.seeds)

    def observe(self) -> dict[int, Observed]:
        return dict(zip(self.runs, liveness.observe(list(self.runs.values())), strict=True))

    def replay(self, under_way: set[int]) -> list[Plan]:
        """Give the sampler the earlier trials. Returns plans for the jobs with no folder."""
        seen, plans = self.observe(), []
        for trial, overrides in enumerate(self.record.trials):
            self.sampler.replay(trial, self.space.point_of(overrides))
            jobs = self.jobs_of(trial)
            is_pruned = jobs[0] in seen and seen[jobs[0]].state == "pruned"
            if under_way.intersection(jobs):
                self.unfinished[trial] = under_way.intersection(jobs)
            if missing := [job for job in jobs if job not in seen and not is_pruned]:
                plans += self._plan_or_refuse(trial, missing)
            if trial not in self.unfinished:
                self.sampler.tell(trial, self.outcome(trial, seen))
        return plans

    def propose(self) -> list[Plan]:
        """The checked plans of a new trial. There are none if it is refused."""
        trial = len(self.record.trials)
        self.record.trials.append(self.space.overrides_at(self.sampler.ask(trial)))
        if not (plans := self._plan_or_refuse(trial, list(self.jobs_of(trial)))):
            self.sampler.tell(trial, Outcome())
        return plans

    def _plan_or_refuse(self, trial: int, jobs: list[int]) -> list[Plan]:
        try:
            plans = list(map(self.plan, jobs))
        except Refusal as error:
            if not (self.runs or isinstance(error, Unsupported)):
                raise  # most likely a typing mistake, which every trial would share
            print(labelled(f"trial {trial} is refused", error), flush=True)
            return []
        self.runs |= {job_number(plan): plan.run for plan in plans}
        self.unfinished.setdefault(trial, set()).update(jobs)
        return plans

    def plan(self, job: int) -> Plan:
        trial, seed = divmod(job, self.seeds)
        own = [*self.record.trials[trial], *self.space.seeds[seed : seed + 1]]
        resolved, folder = self._jobs.resolve(job, merge_overrides(own, self.later))
        if self._objective and resolved.config["train"]["monitor_mode"] is None:
            # An earlier release had another default.
            resolved.config["train"]["monitor_mode"] = self._objective.monitor_mode
        plan = checked_plan(draft_plan(resolved, folder))
        self._check_objective(plan.train)
        if self.sweeper.pruner and not plan.train.eval_every:
            raise Refusal(
                f"hydra.sweeper.pruner={self.sweeper.pruner} ends trials at their evaluations, and "
                "these have one only at the end.\nSet train.eval_every, as to a tenth of the run."
            )
        return plan

    def _check_objective(self, train: TrainSettings) -> None:
        if self._objective is None:
            self.sweeper.check_direction(train)
            self._objective = train
        ours, theirs = (
            f"the {each.direction} of {each.monitor}" for each in (self.objective, train)
        )
        if ours != theirs:
            raise Refusal(
                f"the search looks for {ours}, and this job would go by {theirs}.\n"
                "Give all its trials one train.monitor, or start a new search."
            )

    def as_trial(self, plan: Plan) -> Plan:
        """The plan with the search's code and its pruner."""
        folder, sweeper, job = self._jobs.folder, self.sweeper, job_number(plan)
        if self.record.snapshot:
            plan = replace(plan, snapshot=str(folder / self.record.snapshot))
        first = self.runs.get(job - job % self.seeds)
        if not (sweeper.pruner and first):
            return plan
        search = os.path.relpath(folder, plan.folder)
        leader = os.path.relpath(first.path, plan.folder) if job % self.seeds else None
        rule = (sweeper.pruner, sweeper.reduction_factor, sweeper.min_evaluations)
        return replace(plan, pruning=Pruning(*rule, search, leader))

    def end_job(self, job: int, is_pruned: bool = False) -> bool:
        """Returns whether that has ended its trial."""
        trial = job // self.seeds
        (others := self.unfinished[trial]).discard(job)
        for other in others if is_pruned else ():
            with self.runs[other].editing() as record:
                if record.state == "queued" and not record.attempt:
                    record.state, record.reason = "pruned", FOLLOWS_LEADER
        if others:
            return False
        del self.unfinished[trial]
        own = {job: self.runs[job] for job in self.jobs_of(trial) if job in self.runs}
        seen = dict(zip(own, liveness.observe(list(own.values())), strict=True))
        self.sampler.tell(trial, self.outcome(trial, seen))
        return True

    def outcome(self, trial: int, seen: dict[int, Observed]) -> Outcome:
        first = self.jobs_of(trial)[0]
        if first in seen and seen[first].state == "pruned":
            return Outcome(pruned_after=published_costs(self.runs[first], self.objective))
        values = self.values(trial, seen)
        return Outcome(self.cost(values)) if values else Outcome()

    def cost(self, values: list[float]) -> float:
        return self.objective.cost({self.objective.monitor: statistics.fmean(values)})

    def values(self, trial: int, seen: dict[int, Observed]) -> list[float]:
        """The objective of each seed's exported weights. Empty unless all have a finite one."""
        records, monitor = [seen.get(job) for job in self.jobs_of(trial)], self.objective.monitor
        results = [record.results for record in records if record and record.state == "completed"]
        if any(monitor not in each for each in results):
            raise Failure(
                f"a search follows train.monitor, and trial {trial} has no {monitor}.\n"
                "The recipe needs an eval_data(), and a loss() or a score() that gives it."
            )
        values = [each[monitor] for each in results if each[monitor] is not None]
        return values if len(values) == len(records) else []

    def label(self, plan: Plan) -> str:
        trial, seed = divmod(job_number(plan), self.seeds)
        varied = [
            *self.space.searched_in(self.record.trials[trial]),
            *self.space.seeds[seed : seed + 1],
        ]
        name = Path(plan.folder).relative_to(self._jobs.folder)
        return " ".join([str(name), *(each.lstrip("+") for each in varied)])
