"""Continue a run in its folder, the jobs of a sweep that have not completed, or a search."""

from dataclasses import replace
from pathlib import Path

from launcher.base.errors import Exit, Refusal
from launcher.clusters import liveness
from launcher.commands.arguments import add_overrides, parser_for, split_folder
from launcher.commands.hydra_callbacks import HydraCallbacks
from launcher.commands.launch import check_plans, launch, on_rank_zero, report_results
from launcher.commands.replanning import enter_project, has_more_to_do, replan
from launcher.config.compose import Composer
from launcher.records.code import import_from
from launcher.records.entering import job_config
from launcher.records.outputs import find, is_sweep
from launcher.records.plan import Plan
from launcher.records.record import Observed
from launcher.records.search import read_search
from launcher.records.stored import load_plan
from launcher.reports.display import command_for, shown_path


def main(argv: list[str]) -> int:
    parser = parser_for("resume", __doc__, folder=True)
    add_overrides(parser)
    parser.add_argument("--project", help="the folder with the code; by default, the run's own")
    args = split_folder(parser.parse_intermixed_args(argv))
    config_dir = args.config_dir and str(Path(args.config_dir).absolute())
    return on_rank_zero(lambda: _resume(args.dir, args.overrides, config_dir, args.project))


def _resume(
    name: str | None, overrides: list[str], config_dir: str | None, project: str | None
) -> int:
    folder, runs = find(name)
    if search := read_search(folder):
        from launcher.commands.search import resume_search

        enter_project(runs[0], project)
        return resume_search(search, folder, runs, overrides, config_dir)
    records = liveness.observe(runs)
    chosen = [
        (run, record)
        for run, record in zip(runs, records, strict=True)
        if not record.alive and has_more_to_do(record, overrides)
    ]
    if not chosen and (alive := [record for record in records if record.alive]):
        raise Refusal(
            f"{shown_path(folder)} is still {alive[0].state}.\n"
            f"Wait for it, or stop it first: {command_for('cancel', folder)}"
        )
    if not chosen:
        _refuse_unused(folder, records, overrides)
        print(f"{shown_path(folder)} has completed. To train further, add train.steps=N.")
        return Exit.OK

    if load_plan(chosen[0][0].path).entry:
        raise Refusal(f"{shown_path(folder)} is not a training.\nRun its command again.")
    enter_project(chosen[0][0], project)
    drafts = replan(chosen, Composer(config_dir), overrides, keeps_rerun_code=not project)
    if len(snapshots := {draft.snapshot for draft in drafts}) == 1 and (
        snapshot := snapshots.pop()
    ):
        import_from(Path(snapshot))  # today's code may no longer have what the jobs name
    plans = list(map(_from_its_snapshot, check_plans(drafts, folder)))
    callbacks = HydraCallbacks(job_config(plans[0]))
    with callbacks.around(multirun=is_sweep(folder)):
        return report_results(folder) if launch(plans, folder, callbacks) else Exit.OK


def _refuse_unused(folder: Path, records: list[Observed], overrides: list[str]) -> None:
    """Refuse new overrides for a completed run. A script that loops may repeat its old ones."""
    applied = set.intersection(*(set(record.overrides) for record in records))
    if new := [
        each for each in overrides if each not in applied and not each.startswith("cluster")
    ]:
        raise Refusal(
            f"{shown_path(folder)} has completed, so {' '.join(new)} would change nothing.\n"
            "To train further, add train.steps=N. For other settings, start a new run or sweep."
        )


def _from_its_snapshot(plan: Plan) -> Plan:
    """This command may have imported today's code, so such a job's ranks are not forked from it."""
    if not plan.snapshot:
        return plan
    note = "this goes on with the code that it began with, so that its result compares."
    return replace(plan, forkable=False, notices=[*plan.notices, note])
