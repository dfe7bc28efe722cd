"""What training, sweeps and resumes share: check plans, start them, and report the results."""

import shutil
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from launcher import pickled
from launcher.base.errors import Exit, Refusal, Unsupported, labelled
from launcher.base.streams import ignore_write_errors
from launcher.clusters import awaiting, liveness
from launcher.clusters.base import JobEvents
from launcher.clusters.external import External, find_external_launch
from launcher.clusters.selection import choose_cluster
from launcher.commands import outcome
from launcher.commands.snapshots import git_state, with_snapshots
from launcher.config.planning import checked_plan
from launcher.records.outputs import add_to_sweep, is_sweep
from launcher.records.plan import Plan, with_values
from launcher.records.reading import DamagedFile
from launcher.records.record import Headline, Observed, Record
from launcher.records.stored import redacted, save_config, save_plan
from launcher.records.study import Study
from launcher.reports import table
from launcher.reports.display import Display, command_for, shown_path

_WRITERS = 8


def on_rank_zero(command: Callable[[], int]) -> int:
    """Under srun or torchrun, only rank 0 runs the command. The others wait for its plan."""
    ignore_write_errors()
    external = find_external_launch()
    if external is None:
        return command()
    if external.rank:
        return external.follow()
    try:
        return command()
    finally:
        external.broadcast({})  # releases the ranks that are still waiting for a plan


def labels(plans: list[Plan], folder: Path) -> dict[Path, str]:
    """A label for each job of a sweep, by its folder. A single run has none."""
    varied = table.varied([plan.overrides for plan in plans])
    return {
        plan.run.path: f"{plan.run.path.relative_to(folder)} {table.label(values)}".strip()
        for plan, values in zip(plans, varied, strict=True)
        if plan.run.path != folder
    }


def check_plans(plans: list[Plan], folder: Path) -> list[Plan]:
    """Check every job before any starts. Returns those that are to run."""
    names, kept = labels(plans, folder), []
    if names and any(plan.settings.debug for plan in plans):
        raise Refusal("debug=true runs one job, in this process.\nLeave out -m, or name one job.")
    for plan in plans:
        name = names.get(plan.run.path)
        try:
            kept.append(checked_plan(plan))
        except Unsupported as error:
            if not name:
                raise
            if not plan.settings.skip_unsupported:
                advice = "To leave such jobs out and run the rest, add skip_unsupported=true."
                raise Refusal(f"job {name}: {error}\n{advice}") from None
            print(labelled(f"left out job {name}", str(error).partition("\n")[0]))
    if not kept:
        raise Refusal("every job of the sweep is unsupported.")
    if len({plan.settings.cluster.locate() for plan in kept}) > 1:
        raise Refusal("a sweep cannot mix clusters.\nRun one sweep for each.")
    if len(kept) > 1 and isinstance(cluster := choose_cluster(kept[0]), External):
        raise Refusal(
            f"a sweep cannot run inside {cluster.launcher.name}, whose tasks are one job's "
            "ranks.\nUse -m with cluster=slurm, which submits a job for each."
        )
    return kept


def launch(
    plans: list[Plan],
    folder: Path,
    events: JobEvents,
    *,
    grid: list[list[str]] | None = None,
    display: Display | None = None,
) -> bool:
    """Start checked plans. Returns whether they have also ended.

    `folder` is the only run's, or the sweep's. A sweep keeps its `grid` for `extend`.
    """
    cluster = choose_cluster(plans[0])
    with closing(display or Display(labels(plans, folder))) as display:
        display.introduce([Headline(**plan.headline()) for plan in plans])
        display.notices([notice for plan in plans for notice in plan.notices])
        if plans[0].settings.dry_run:
            for name in display.labels.values():
                display.say(f"job {name}")
            display.say(
                cluster.describe(list(map(redacted, plans)), folder)
                + "dry run: nothing was started"
            )
            return False
        with liveness.ownership(folder) as owner:
            plans = enqueue(plans, folder, owner, display, grid)
            outcome.report(folder=folder)
            display.say(f"folder: {shown_path(folder)}")
            if plans := awaiting.wait_here(plans, display) if cluster.runs_here else plans:
                cluster.launch(plans, folder, display, events)
    return cluster.wait


def enqueue(
    plans: list[Plan],
    folder: Path,
    owner: Path,
    display: Display,
    grid: list[list[str]] | None = None,
) -> list[Plan]:
    """Record checked plans as queued, for the command that holds the lock `owner`."""
    plans = list(map(_with_own_recipe, plans))
    if not plans[0].trial:
        plans = with_snapshots(plans, folder, choose_cluster(plans[0]))
        display.notices([notice for plan in plans for notice in plan.notices])
    _queue_all(plans, owner)
    if new := [plan.run.path for plan in plans if plan.run.path != folder and not plan.resumed]:
        add_to_sweep(folder, new, grid)
    return plans


def _with_own_recipe(plan: Plan) -> Plan:
    """A run keeps a copy of a pickled recipe, so that it can be resumed from its folder."""
    if plan.resumed or not (value := pickled.own_copy(plan.config, plan.run.path)):
        return plan
    plan.run.private.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(plan.config["recipe"]["file"], value["recipe.file"])
    return replace(plan.with_values(value), asked=with_values(plan.asked, value))


def _queue_all(plans: list[Plan], owner: Path) -> None:
    """Write each run's record and plan. Threads overlap the waits for the disk to sync."""
    _queue(plans[0], owner)  # first, so that one of two racing resumes gets the whole sweep
    with ThreadPoolExecutor(_WRITERS) as pool:
        list(pool.map(partial(_queue, owner=owner), plans[1:]))


def _queue(plan: Plan, owner: Path) -> None:
    run = plan.run
    fields: dict[str, Any] = {"owner": liveness.owner_name(owner, run), "notices": plan.notices}
    fields["after"] = plan.settings.cluster.after
    if plan.resumed is None:
        fields["rerun_of"] = plan.rerun_of
        run.create(
            Record(**plan.headline(), overrides=plan.overrides, **fields, **git_state(plan.cwd))
        )
        save_config(plan)
        save_plan(plan)
        return
    try:
        run.read()
    except DamagedFile:
        run.create(Record(**plan.headline(), overrides=plan.overrides))
    with run.editing() as record:
        if record.restarts != plan.resumed.restarts:
            raise Refusal(f"{run.path} has just been resumed by another command.")
        record.clear_error()
        record.reason = record.cancel_requested = record.compute_dtype = None
        record.job_id = record.slurm_cluster = record.submission = record.attempt = None
        record.pending_overrides, record.pack = plan.resumed.overrides, []
        record.state, record.restarts = "queued", record.restarts + 1
        record.has_trained = False
        vars(record).update(fields)
        save_plan(plan)


def report_results(folder: Path, judged: list[Path] | None = None) -> Exit:
    """Print where the results are, after a table if it is a sweep.

    Returns the exit status, which is that of the `judged` runs, or of all.
    """
    study = Study.of(str(folder))
    runs, records = study.runs, liveness.observe(study.runs)
    if is_sweep(folder):
        from launcher.reports.comparison import Comparison
        from launcher.reports.report import write_report

        comparison = Comparison(study, records)
        print("\n" + table.as_text(comparison.run_rows) + "\n")
        if comparison.over:
            print(f"mean ± standard deviation over seeds:\n{table.as_text(comparison.group_rows)}")
            print(table.printable(f"{comparison.verdict()}\n".lstrip()))
        print(f"report: {shown_path(write_report(comparison, folder)[0])}")
    own = set(judged or (run.path for run in runs))
    status = exit_status([each for run, each in zip(runs, records, strict=True) if run.path in own])
    for run, record in zip(runs, records, strict=True):
        if record.refused and record.state != "failed":  # a refused resume, now reported
            run.update(error=None, refused=False, failed_rank=None)
    if status != Exit.REFUSED:
        print(f"results: {shown_path(folder)}")
    if status == Exit.STOPPED:
        print(f"continue: {command_for('resume', folder)}")
    return status


def exit_status(records: list[Observed]) -> Exit:
    if all(record.refused for record in records):
        return Exit.REFUSED
    if any(record.state == "failed" or record.refused for record in records):
        return Exit.FAILED
    return Exit.OK if all(record.is_finished for record in records) else Exit.STOPPED
