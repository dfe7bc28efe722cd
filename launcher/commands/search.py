"""Start or resume a hyperparameter search, in which Optuna proposes trials for `train.monitor`.

It is one experiment, so all trials run from one snapshot of the code and the configs. What can be
checked is checked here, in the command. A `SearchDriver` then runs it, and for a cluster that
queues jobs does so in a process that outlives the terminal.
"""

import os
import shutil
from functools import partial
from pathlib import Path

from hydra.types import RunMode
from omegaconf import DictConfig

from launcher.base.errors import Exit, Refusal, labelled, some
from launcher.base.notices import collecting
from launcher.clusters.external import External
from launcher.clusters.selection import choose_cluster
from launcher.clusters.snapshot import ProjectCode, TooLarge, next_snapshot, renew_launcher
from launcher.commands.detaching import SearchFollower, detach
from launcher.commands.exits import exit_status_of
from launcher.commands.hydra_callbacks import HydraCallbacks
from launcher.commands.launch import check_plans, launch
from launcher.commands.replanning import has_more_to_do, replan
from launcher.commands.sweep import SweepJobs
from launcher.config.compose import Composer
from launcher.config.overrides import key_of
from launcher.config.resumption import merge_overrides
from launcher.records.folder import RunFolder
from launcher.records.plan import Plan
from launcher.records.record import Observed
from launcher.records.search import SearchRecord, cancel_mark, is_search
from launcher.records.stored import load_plan
from launcher.reports.display import Display, command_for, shown_path
from launcher.search.sweeper import OptunaSweeper, seed_overrides

_CONFIG_DIR = Path("config-dir")  # in the snapshot
_WAIT = "cluster.wait"


def start_search(composer: Composer, typed: list[str], config: DictConfig, folder: Path) -> int:
    OptunaSweeper.of(config, is_stored=False)  # to refuse before the snapshot is taken
    config_dir = composer.config_dir and str(Path(composer.config_dir).absolute())
    record = SearchRecord([*typed, *seed_overrides(config)], composer.config_name, config_dir, None)
    snapshot = next_snapshot(folder)
    try:
        if config.get("dry_run") is not True:
            record.snapshot = _take_snapshot(snapshot, folder, config_dir)
        search = _Search(record, folder, [], None)
        return search.run(search.first_trial(), [])
    finally:
        if not is_search(folder):  # nothing has begun, so the folder is left empty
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
) -> int:
    if record.is_running(folder):
        if record.is_detached and not overrides and not cancel_mark(folder).exists():
            print(f"the search in {shown_path(folder)} is running; following it")
            return SearchFollower(folder).follow()
        raise Refusal(
            f"the search in {shown_path(folder)} is still running.\n"
            f"Wait for it, or stop it first: {command_for('cancel', folder)}"
        )
    if record.snapshot:
        renew_launcher(folder / record.snapshot)
    before, record.later = record.later, merge_overrides(record.later, overrides)
    search = _Search(record, folder, runs, config_dir)
    if searched := search.trials.space.keys & set(map(key_of, overrides)):
        raise Refusal(
            f"{some(sorted(searched))} is what the search varies, so a resume cannot set it.\n"
            "Start a new search, or a run of its own."
        )
    plans, running = search.earlier_trials(_split_overrides(overrides)[1])
    return search.run(plans or ([] if running else search.first_trial()), running, before)


class _Search:
    """Plans a search's first jobs, and hands over to its driver. `runs` are its jobs so far."""

    def __init__(
        self, record: SearchRecord, folder: Path, runs: list[RunFolder], config_dir: str | None
    ) -> None:
        self._record, self._folder = record, folder
        snapshot = folder / record.snapshot if record.snapshot else None
        if not config_dir and record.config_dir:
            config_dir = str(snapshot / _CONFIG_DIR) if snapshot else record.config_dir
        self._composer = composer = Composer(config_dir, record.config_name, snapshot)
        # The space must not have a resume's other overrides, which reach only unfinished trials.
        for_sweeper, for_trials = _split_overrides(record.later)
        config = composer.compose(merge_overrides(record.overrides, for_sweeper), RunMode.MULTIRUN)
        with collecting([]) as notices:
            sweeper = OptunaSweeper.of(config, is_stored=bool(runs))
        Display({}).notices(notices)
        from launcher.commands.trials import Trials  # only now is Optuna known to be there

        jobs = SweepJobs(composer, config, folder)
        self.trials = Trials(record, jobs, sweeper, runs)
        self.trials.later, self._callbacks = for_trials, HydraCallbacks(config)

    def first_trial(self) -> list[Plan]:
        """The plans of the next trial that is not refused, if the search has any left."""
        plans: list[Plan] = []
        while not (plans or self.trials.are_all_proposed):
            plans = self.trials.propose()
        if not self.trials.runs:
            raise Refusal("the search could run no trial: all were refused.")
        return plans

    def earlier_trials(self, overrides: list[str]) -> tuple[list[Plan], list[Plan]]:
        """The plans of the jobs that a resume starts again, and of those that are still running."""
        trials = self.trials
        if overrides:  # a typing mistake must not use the remaining trials up
            trials.plan(next(iter(trials.runs)))
        seen = trials.observe()
        again = [job for job in seen if self._goes_on(job, seen, overrides)]
        alive = [job for job, record in seen.items() if record.alive]
        for job, record in seen.items():
            if record.state == "failed" and job not in again:
                retry = command_for("resume", trials.runs[job].path)
                print(labelled("notice", f"job {job} stays failed. To try it again: {retry}"))
        if overrides and len(again) < len(seen):
            print(
                labelled(
                    "notice",
                    f"jobs that have ended or are running do not get {' '.join(overrides)}.",
                )
            )
        drafts = replan([(trials.runs[job], seen[job]) for job in again], self._composer, overrides)
        plans = check_plans(drafts, self._folder) if drafts else []
        plans += trials.replay(under_way={*again, *alive})
        return plans, [load_plan(trials.runs[job].path) for job in alive]

    def _goes_on(self, job: int, seen: dict[int, Observed], overrides: list[str]) -> bool:
        """A job that has failed by an error of its own does not, and one that was killed does."""
        record, leader = seen[job], seen.get(job - job % self.trials.seeds)
        if record.alive or "pruned" in (record.state, leader and leader.state):
            return False
        if record.state == "failed":
            return self.trials.runs[job].load().is_active
        return has_more_to_do(record, overrides)

    def run(
        self, plans: list[Plan], running: list[Plan], later_before: list[str] | None = None
    ) -> int:
        from launcher.commands.search_driver import SearchDriver

        folder, known = self._folder, [*plans, *running]
        first = known[0] if known else load_plan(next(iter(self.trials.runs.values())).path)
        cluster = choose_cluster(first)
        if first.settings.debug or isinstance(cluster, External):
            raise Refusal(
                "a search starts its trials' processes itself, so it cannot run with debug=true, "
                "or inside srun or torchrun.\nRun one of its trials that way."
            )
        if first.settings.dry_run:
            launch(plans, folder, self._callbacks)
            return Exit.OK
        driver = SearchDriver(self.trials, folder, cluster, self._callbacks, first)
        driver.later_before = later_before or []
        cancel_mark(folder).unlink(missing_ok=True)
        self._record.is_detached = bool(known) and not cluster.runs_here
        if not self._record.is_detached:
            return driver.run(plans, running)
        follower = SearchFollower(folder)
        detach(folder, lambda ready: exit_status_of(partial(driver.run, plans, running, ready)))
        print(f"the search outlives this terminal; to end it: {command_for('cancel', folder)}")
        # A job that was still in the queue has not been planned with a resume's overrides.
        asked = [each.partition("=")[2] for each in self.trials.later if key_of(each) == _WAIT]
        waits = asked[-1].lower() != "false" if asked else first.settings.cluster.wait is not False
        return follower.follow(lambda: not waits and _is_submitted(first))


def _is_submitted(plan: Plan) -> bool:
    return (
        plan.run.record.exists() and (record := plan.run.load()).is_active and record.is_submitted
    )


def _split_overrides(overrides: list[str]) -> tuple[list[str], list[str]]:
    """The overrides for the sweeper, and those for the trials."""
    for_sweeper = [each for each in overrides if key_of(each).startswith("hydra.sweeper.")]
    return for_sweeper, [each for each in overrides if each not in for_sweeper]
