"""Start a new run from an earlier one's config and code, or a new sweep from a sweep's."""

import os
import shutil
from argparse import Namespace
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from launcher.base.errors import Exit, Refusal, some
from launcher.clusters.snapshot import next_snapshot
from launcher.commands.arguments import add_overrides, parser_for, split_folder
from launcher.commands.hydra_callbacks import HydraCallbacks
from launcher.commands.launch import check_plans, launch, on_rank_zero, report_results
from launcher.commands.repeating import EarlierRun, grid_of_sweep
from launcher.commands.replanning import enter_project
from launcher.config.compose import Composer
from launcher.config.errors import readable_errors
from launcher.config.overrides import key_of
from launcher.config.planning import draft_plan
from launcher.config.resumption import Resumption
from launcher.records.entering import job_config
from launcher.records.outputs import claim, find, is_sweep
from launcher.records.plan import Plan, leaves
from launcher.reports.display import shown_path
from launcher.reports.table import cell, varied
from launcher.targets import escaped

_FOLDER_KEYS = ("hydra.run.dir", "hydra.sweep.dir")


def main(argv: list[str]) -> int:
    parser = parser_for("rerun", __doc__, folder=True)
    add_overrides(parser)
    args = split_folder(parser.parse_intermixed_args(argv))
    return on_rank_zero(lambda: _rerun(args))


def _rerun(args: Namespace) -> Exit:
    source, runs = find(args.dir)
    config_dir, here = args.config_dir and str(Path(args.config_dir).absolute()), Path.cwd()
    earlier = list(map(EarlierRun, runs))
    enter_project(runs[0], None, offers_choice=False)
    composer = Composer(config_dir, snapshot=earlier[0].snapshot)
    chosen = [o.partition("=")[2] for o in args.overrides if key_of(o) in _FOLDER_KEYS]
    overrides = [each for each in args.overrides if key_of(each) not in _FOLDER_KEYS]
    grid = grid_of_sweep(source, earlier) if is_sweep(source) else None
    typed = varied([each.record.overrides for each in earlier])
    swept = [
        key for key in map(key_of, overrides) if key in typed[0] and all(t[key] for t in typed)
    ]
    if swept:
        raise Refusal(
            f"{some(swept)} is what the sweep varies, so one value would repeat the same job.\n"
            "Rerun one of its jobs, or add the value with `extend`."
        )
    with readable_errors():
        name = composer.compose([f"hydra.run.dir={each}" for each in chosen[-1:]]).hydra.run.dir
    wanted = (here if chosen else Path.cwd()) / Path(str(name)).expanduser()
    with claim(wanted, may_rename=not chosen) as folder:
        resumption = Resumption(composer, overrides, "rerun")
        drafts = [
            _draft(each, resumption, folder / each.run.path.relative_to(source)) for each in earlier
        ]
        drafts[0].notices += dict.fromkeys(_notices(earlier, drafts, source))
        plans = check_plans(drafts, folder)
        # This process has imported the first run's code.
        first = drafts[0].snapshot
        plans = [replace(p, forkable=p.forkable and p.snapshot == first) for p in plans]
        if not plans[0].settings.dry_run:
            plans = _with_own_snapshots(plans, folder)
        callbacks = HydraCallbacks(job_config(plans[0]))
        with callbacks.around(multirun=is_sweep(source)):
            if not launch(plans, folder, callbacks, grid=grid):
                return Exit.OK
            if not is_sweep(source):
                _compare(earlier[0], plans[0])
            return report_results(folder)


def _draft(earlier: EarlierRun, resumption: Resumption, folder: Path) -> Plan:
    job = resumption.continuing(
        earlier.run, folder, earlier.plan.hydra, _own_paths(earlier, folder)
    )
    return replace(earlier.pinned(draft_plan(job, folder)), rerun_of=str(earlier.run.path))


def _own_paths(earlier: EarlierRun, folder: Path) -> dict[str, Any]:
    """New values for the paths that lead into the earlier run's folder, which must not change."""
    plan, old, values = earlier.plan, earlier.run.planned_in(), {}
    for key, value in leaves(plan.asked):
        if isinstance(value, str) and value and key != "recipe.file":  # a pickle is copied later
            path = Path(os.path.normpath(Path(plan.cwd, value)))
            if path.is_relative_to(old) and not Path(plan.cwd).is_relative_to(old):
                values[key] = escaped(str(folder / path.relative_to(old)))
    return values


def _notices(earlier: list[EarlierRun], drafts: list[Plan], source: Path) -> list[str]:
    """All that may keep the new runs from giving the old results."""
    notices, seen = [], set()
    for each, draft in zip(earlier, drafts, strict=True):
        if (version := (each.snapshot, str(each.record.versions))) not in seen:
            seen.add(version)
            notices += each.code_notices(shown_path(source)) + each.package_notices(draft)
        notices += each.resume_notices()
    return notices


def _with_own_snapshots(plans: list[Plan], folder: Path) -> list[Plan]:
    """Copy the code, so that the new runs do not need the old folder."""

    @cache
    def copy(snapshot: str) -> str:
        return str(shutil.copytree(snapshot, next_snapshot(folder), symlinks=True))

    return [replace(plan, snapshot=plan.snapshot and copy(plan.snapshot)) for plan in plans]


def _compare(earlier: EarlierRun, plan: Plan) -> None:
    then, now, name = earlier.record, plan.run.load(), shown_path(earlier.run.path)
    if not then.state == now.state == "completed":
        return
    if then.outcome == now.outcome:
        print(f"that is exactly the result of {name}")
        return
    changes = (
        f"{metric} {cell(value)} ({now.outcome[metric] - value:+.3g} now)"
        for metric, value in then.outcome.items()
        if None not in (value, now.outcome.get(metric))
    )
    print(f"{name} had {', '.join(changes) or 'other metrics'}")
