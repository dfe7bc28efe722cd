"""A hyperparameter search: a Hydra sweeper proposes trials, to optimise `train.monitor`.

It is one experiment, so all trials run from one snapshot of the code and the configs. A resume
replays the sweeper from its seed, and answers the trials that it repeats from their records.
"""

import os
import shutil
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from hydra.types import RunMode
from omegaconf import DictConfig

from launcher.base.errors import Exit, Failure, Refusal, Unsupported, labelled, some
from launcher.clusters import liveness
from launcher.clusters.slurm.cluster import follow
from launcher.clusters.snapshot import ProjectCode, TooLarge, next_snapshot, renew_launcher
from launcher.commands.hydra_callbacks import HydraCallbacks
from launcher.commands.launch import check_plans, labels, launch, report_results
from launcher.commands.replanning import has_more_to_do, replan
from launcher.commands.sweep import SweepJobs
from launcher.commands.sweeper import (
    TrialResult,
    check_sweeper,
    monitor_settings,
    run_sweeper,
    seed_overrides,
    total_trials,
)
from launcher.config.compose import Composer
from launcher.config.overrides import key_of, normalise, parse
from launcher.config.planning import checked_plan
from launcher.config.resumption import merge_overrides
from launcher.records.code import import_from
from launcher.records.folder import RunFolder
from launcher.records.outputs import is_sweep
from launcher.records.plan import Plan
from launcher.records.record import Observed
from launcher.records.search import SearchRecord, cancel_mark, forget_search
from launcher.records.stored import load_plan
from launcher.reports import table
from launcher.reports.display import Display, command_for, shown_path

_CONFIG_DIR = Path("config-dir")  # in the snapshot
_WAITING = "cluster.wait=true"


def start_search(composer: Composer, typed: list[str], config: DictConfig, folder: Path) -> Exit:
    check_sweeper(config)
    config_dir = composer.config_dir and str(Path(composer.config_dir).absolute())
    record = SearchRecord([*typed, *seed_overrides(config)], composer.config_name, config_dir, None)
    snapshot = next_snapshot(folder)
    try:
        if config.get("dry_run") is not True:
            record.snapshot = _take_snapshot(snapshot, folder, config_dir)
        return _Search(record, folder, [], None).run()
    finally:
        if not is_sweep(folder):  # no trial has begun, so the folder is left empty
            forget_search(folder)
            shutil.rmtree(snapshot, ignore_errors=True)


def _take_snapshot(snapshot: Path, folder: Path, config_dir: str | None) -> str | None:
    display, more = Display({}), {_CONFIG_DIR: Path(config_dir)} if config_dir else {}
    try:
        display.notices(ProjectCode(Path.cwd()).take_snapshot(snapshot, more))
    except TooLarge as error:
        display.notices([f"later edits will reach this search's trials: {error}"])
        return None
    return os.path.relpath(snapshot, folder)


def resume_search(
    record: SearchRecord,
    folder: Path,
    runs: list[RunFolder],
    overrides: list[str],
    config_dir: str | None,
) -> Exit:
    if record.is_running(folder):
        raise Refusal(
            f"the search in {shown_path(folder)} is still running.\n"
            f"Wait for it, or stop it first: {command_for('cancel', folder)}"
        )
    if record.snapshot:
        renew_launcher(folder / record.snapshot)
    cancel_mark(folder).unlink(missing_ok=True)
    if searched := _searched_keys(record) & set(map(key_of, overrides)):
        raise Refusal(
            f"{some(sorted(searched))} is what the search varies, so a resume cannot set it.\n"
            "Start a new search, or a run of its own."
        )
    before, record.later = record.later, merge_overrides(record.later, overrides)
    search = _Search(record, folder, runs, config_dir)
    try:
        return search.run(overrides)
    except Refusal:  # the overrides of a refused resume are dropped
        record.later = before
        record.save(folder)
        raise


def _searched_keys(record: SearchRecord) -> set[str]:
    parsed = [parse(normalise(override, sweeping=True)) for override in record.overrides]
    fixed = {each.key_or_group for each in parsed if not each.is_sweep_override()}
    return {key_of(override) for trial in record.trials for override in trial} - fixed


class _EndOfSearch(BaseException):
    """Ends a search from inside its sweeper, which would take an Exception for a failed trial."""


class _Search:
    """Drives a search from this process. `runs` are the trials that it has had so far."""

    def __init__(
        self, record: SearchRecord, folder: Path, runs: list[RunFolder], config_dir: str | None
    ) -> None:
        self.record, self.folder = record, folder
        self.snapshot = folder / record.snapshot if record.snapshot else None
        if self.snapshot:
            import_from(self.snapshot)
        if not config_dir and record.config_dir:
            config_dir = str(self.snapshot / _CONFIG_DIR) if self.snapshot else record.config_dir
        composer = Composer(config_dir, record.config_name, self.snapshot)
        # The sweeper must not see a resume's other overrides, or it would propose other trials.
        for_sweeper, self.for_trials = _split_overrides(record.later)
        config = composer.compose(merge_overrides(record.overrides, for_sweeper), RunMode.MULTIRUN)
        if runs and config.train.monitor_mode is None:  # an earlier release had another default
            config.train.monitor_mode = load_plan(runs[0].path).train.monitor_mode
        self._train = monitor_settings(config)
        check_sweeper(config)
        record.total = total_trials(config)
        self.jobs, self.callbacks = SweepJobs(composer, config, folder), HydraCallbacks(config)
        self.runs = {int(load_plan(run.path).hydra["job"]["num"]): run for run in runs}
        self.to_replay = dict(enumerate(record.trials))  # earlier trials, not yet proposed again
        self.is_stopped = self.is_dry = False

    def run(self, overrides: list[str] | None = None) -> Exit:
        """Run the search to its end. `overrides` are those of a resume, and None at the start."""
        with liveness.ownership(self.folder) as owner, self.callbacks.around(multirun=True):
            self.record.owner = os.path.relpath(owner, self.folder)
            try:
                if overrides is not None:
                    self._finish_earlier(overrides)
                run_sweeper(self.jobs, self.callbacks, self._run_batch)
            except _EndOfSearch:
                if self.is_dry:
                    return Exit.OK
            except ValueError as error:  # Optuna's, when no trial has a result or no range is valid
                if not self.runs:
                    raise Refusal(f"the search could run no trial: {error}") from None
                if self._results() and overrides is None:
                    raise
            return self._report()

    def _finish_earlier(self, overrides: list[str]) -> None:
        """Resume interrupted trials. One that was reported to the sweeper as failed stays so."""
        _, own = _split_overrides(overrides)
        if own:  # a typing mistake must not use the remaining trials up
            self._plan(next(iter(self.runs)))
        seen = self._observe(list(self.runs))
        if alive := [load_plan(self.runs[n].path) for n, record in seen.items() if record.alive]:
            with closing(Display(labels(alive, self.folder))) as display:
                follow(alive, self.folder, display, self.callbacks)
            seen = self._observe(list(self.runs))
        jobs = [
            (self.runs[number], record)
            for number, record in seen.items()
            if has_more_to_do(record, own)
            if number >= self.record.judged or record.state != "failed"
        ]
        resumed = {run.path for run, _ in jobs}
        for number, record in seen.items():
            if record.state == "failed" and self.runs[number].path not in resumed:
                retry = command_for("resume", self.runs[number].path)
                print(labelled("notice", f"trial {number} stays failed. To try it again: {retry}"))
        if own and len(jobs) < len(seen):
            print(labelled("notice", f"the trials that have ended did not have {' '.join(own)}."))
        if drafts := replan(jobs, self.jobs.composer, merge_overrides(own, [_WAITING])):
            self._launch(check_plans(drafts, self.folder), earlier=None)
        if own and any(record.refused for record in liveness.observe([run for run, _ in jobs])):
            report_results(self.folder)
            raise Refusal(f"a trial has refused {' '.join(own)}, so the search goes no further.")

    def _run_batch(self, batch: list[list[str]]) -> list[TrialResult]:
        """Run the trials that the sweeper proposes, apart from those that it is replaying."""
        trials, known = self.record.trials, len(self.record.trials)
        numbers = []
        for proposal in batch:
            number = next((n for n, old in self.to_replay.items() if old == proposal), None)
            if number is not None:
                numbers.append(number)
                del self.to_replay[number]
            # A sweeper that does not repeat itself would otherwise go past the total.
            elif not self.to_replay or len(trials) < (self.record.total or len(trials) + 1):
                numbers.append(len(trials))
                trials.append(proposal)
        outcomes: dict[int, TrialResult] = {}
        plans = {}
        for number in (n for n in numbers if n not in self.runs):
            try:
                plans[number] = self._plan(number)
            except Refusal as error:
                if not (self.runs or plans or isinstance(error, Unsupported)):
                    raise  # most likely a typing mistake, which every trial would share
                print(labelled(f"trial {number} is refused", error))
                outcomes[number] = error
        if plans:
            if cancel_mark(self.folder).exists():
                del trials[known:]
                self.is_stopped = True
                raise _EndOfSearch
            earlier = [run.path for run in self.runs.values()]
            self.runs |= {number: plan.run for number, plan in plans.items()}
            self._launch(list(plans.values()), earlier)
        if len(numbers) < len(batch):
            raise _EndOfSearch
        seen = self._observe([number for number in numbers if number in self.runs])
        outcomes |= {number: self._objective(number, record) for number, record in seen.items()}
        self.record.judged = max(self.record.judged, max(numbers) + 1)
        self.record.save(self.folder)
        return [outcomes[number] for number in numbers]

    def _plan(self, number: int) -> Plan:
        overrides = merge_overrides(self.record.trials[number], self.for_trials)
        return checked_plan(self.jobs.draft(number, [*overrides, _WAITING]))

    def _launch(self, plans: list[Plan], earlier: list[Path] | None) -> None:
        """Run trials to their end, and halt the search if it has been stopped meanwhile."""
        plans = [
            replace(plan, snapshot=str(self.snapshot)) if self.snapshot else plan for plan in plans
        ]
        self.is_dry = plans[0].settings.dry_run
        if not self.is_dry:
            self.record.save(self.folder)
        launch(plans, self.folder, self.callbacks, earlier=earlier)
        if self.is_dry:
            raise _EndOfSearch
        # `cancel` on one trial's folder ends only that trial. `scancel` may be meant for all.
        is_asked = self.callbacks.was_asked_to_stop or cancel_mark(self.folder).exists()
        self.is_stopped = is_asked or any(
            record.state in ("stopped", "cancelled") and not record.cancel_requested
            for record in liveness.observe([plan.run for plan in plans])
        )
        if self.is_stopped:
            raise _EndOfSearch

    def _observe(self, numbers: list[int]) -> dict[int, Observed]:
        return dict(zip(numbers, liveness.observe([self.runs[n] for n in numbers]), strict=True))

    def _objective(self, number: int, record: Observed) -> TrialResult:
        """The monitored metric of a trial's exported weights, or the reason why it has none."""
        if record.state != "completed":
            return Failure(table.note(record) or record.state)
        metrics, monitor = record.results, self._train.monitor
        if monitor not in metrics:
            raise Failure(
                f"a search follows train.monitor, and trial {number} has no {monitor}.\n"
                "The recipe needs an eval_data(), and a loss() or a score() that gives it."
            )
        value = metrics[monitor]
        return Failure(f"{monitor} is not finite") if value is None else float(value)

    def _results(self) -> dict[int, float]:
        seen = self._observe(list(self.runs)).items()
        outcomes = {number: self._objective(number, record) for number, record in seen}
        return {n: value for n, value in outcomes.items() if not isinstance(value, Exception)}

    def _report(self) -> Exit:
        status, results, monitor = report_results(self.folder), self._results(), self._train.monitor
        if results:
            best = min(results, key=lambda number: self._train.cost({monitor: results[number]}))
            job, value = self.runs[best].path.name, table.cell(results[best])
            varied = table.label(table.varied(self.record.trials)[best])
            print(", ".join(filter(None, [f"best: job {job}", f"{monitor} {value}", varied])))
        if self.is_stopped and status != Exit.STOPPED:
            print(f"continue: {command_for('resume', self.folder)}")
        return Exit.STOPPED if self.is_stopped else Exit.OK if results else Exit.FAILED


def _split_overrides(overrides: list[str]) -> tuple[list[str], list[str]]:
    """The overrides for the sweeper, and those for the trials."""
    for_sweeper = [each for each in overrides if key_of(each).startswith("hydra.sweeper.")]
    return for_sweeper, [each for each in overrides if each not in for_sweeper]
