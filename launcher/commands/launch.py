"""What training, sweeping and resuming share: queue checked plans, start them, and conclude."""

import subprocess
from collections.abc import Callable
from contextlib import closing, suppress
from functools import cache
from pathlib import Path
from typing import Any

from launcher.base.errors import Exit, Refusal, Unsupported, labelled
from launcher.clusters import External, choose_cluster, find_outside, liveness
from launcher.config.planning import check_plan
from launcher.reports import table
from launcher.reports.display import Display, command_for, headline, shown_path
from launcher.runs.folder import Record
from launcher.runs.outputs import find, is_sweep, record_sweep
from launcher.runs.plan import Plan


def on_rank_zero(command: Callable[[], int]) -> int:
    """Under srun or torchrun, only rank 0 runs the command. The others wait for its plan."""
    outside = find_outside()
    if outside is None:
        return command()
    if outside.rank:
        return outside.follow()
    try:
        return command()
    finally:
        outside.tell({})  # unless they have had a plan: there is none


def labels(plans: list[Plan], folder: Path) -> dict[Path, str]:
    """How the jobs of a sweep are told apart. A run on its own has no label."""
    varied = table.varied([{"overrides": plan.overrides} for plan in plans])
    return {
        plan.run.path: f"{plan.run.path.relative_to(folder)} {table.label(values)}".strip()
        for plan, values in zip(plans, varied, strict=True)
        if plan.run.path != folder
    }


def checked(plans: list[Plan], folder: Path) -> list[Plan]:
    """Check every job before any starts. Returns those that are to run."""
    names, kept = labels(plans, folder), []
    for plan in plans:
        name = names.get(plan.run.path)
        try:
            check_plan(plan)
            kept.append(plan)
        except Unsupported as error:
            if not name:
                raise
            if not plan.config["skip_unsupported"]:
                advice = "To leave such jobs out and run the rest, add skip_unsupported=true."
                raise Refusal(f"job {name}: {error}\n{advice}") from None
            print(labelled(f"left out job {name}", str(error).partition("\n")[0]))
    if not kept:
        raise Refusal("every job of the sweep is unsupported.")
    clusters = [choose_cluster(plan) for plan in kept]
    if len(set(map(type, clusters))) > 1:
        raise Refusal("a sweep cannot mix clusters.\nRun one sweep for each.")
    if isinstance(clusters[0], External) and len(kept) > 1:
        raise Refusal(
            f"a sweep cannot run inside {clusters[0].outside.name}, whose tasks are one job's "
            "ranks.\nUse -m with cluster=slurm, which submits a job for each."
        )
    return kept


def launch(plans: list[Plan], folder: Path, *, earlier: list[Path] | None = None) -> bool:
    """Start checked plans. Returns whether they have also ended.

    `earlier` lists the jobs that a new sweep has so far; a resumed one keeps its list.
    """
    cluster, names = choose_cluster(plans[0]), labels(plans, folder)
    with closing(Display(names)) as display:
        for line in dict.fromkeys(headline(plan.headline()) for plan in plans):
            display.say(line)
        display.notices([notice for plan in plans for notice in plan.notices])
        if plans[0].config["dry_run"]:
            for name in names.values():
                display.say(f"job {name}")
            display.say(cluster.describe(plans, folder) + "dry run: nothing was started")
            return False
        with liveness.ownership(folder) as owner:
            for plan in plans:
                _queue(plan, owner)
            if earlier is not None:
                record_sweep(folder, [*earlier, *(plan.run.path for plan in plans)])
            display.say(f"folder: {shown_path(folder)}")
            cluster.launch(plans, folder, display)
    return cluster.wait


def _queue(plan: Plan, owner: Path) -> None:
    run = plan.run
    fields = {"owner": liveness.owner_name(owner, run), "notices": plan.notices, **_git(plan.cwd)}
    if plan.state_before is None:
        run.create(**plan.headline(), overrides=plan.overrides, **fields)
        plan.adopt()
        plan.save()
        return
    with run.editing() as record:
        if record["restarts"] != plan.restarts_before:
            raise Refusal(f"{run.path} has just been resumed by another command.")
        cleared = ("error", "traceback", "reason", "refused", "cancel_requested", "job_id")
        record.update(dict.fromkeys((*cleared, "failed_rank", "compute_dtype")), **fields)
        record.update(state="queued", restarts=record["restarts"] + 1)
        plan.save()


@cache
def _git(folder: str) -> dict[str, Any]:
    with suppress(OSError, subprocess.SubprocessError):
        command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
        found = subprocess.check_output(
            command, cwd=folder, text=True, stderr=subprocess.DEVNULL, timeout=10
        )
        commit, _, dirty = found.strip().partition("-")
        return {"git_commit": commit, "git_dirty": bool(dirty)}
    return {"git_commit": None, "git_dirty": None}


def conclude(folder: Path) -> Exit:
    """Say where the results are, after a table if it is a sweep. Returns the exit status."""
    _, runs = find(str(folder))
    records = liveness.observe(runs)
    if is_sweep(folder):
        from launcher.reports.report import write_report

        print("\n" + table.as_text(table.summary(folder, runs, records)) + "\n")
        print(f"report: {shown_path(write_report(folder, runs, records))}")
    status = exit_status(records)
    for run, record in zip(runs, records, strict=True):
        if record.get("refused") and record["state"] != "failed":  # a resume: it has been told
            run.update(error=None, refused=False, failed_rank=None)
    if status != Exit.REFUSED:
        print(f"results: {shown_path(folder)}")
    if status == Exit.STOPPED:
        print(f"continue: {command_for('resume', folder)}")
    return status


def exit_status(records: list[Record]) -> Exit:
    if all(record.get("refused") for record in records):
        return Exit.REFUSED
    if any(record["state"] == "failed" or record.get("refused") for record in records):
        return Exit.FAILED
    return Exit.OK if all(record["state"] == "completed" for record in records) else Exit.STOPPED
