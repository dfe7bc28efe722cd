"""Give a sweep more values, as in seed=0,1,2,3. Only new jobs run, with the sweep's code."""

import copy
from argparse import Namespace
from collections import Counter
from contextlib import ExitStack
from functools import reduce
from pathlib import Path
from typing import Any

from hydra.types import RunMode

from launcher.base.errors import Exit, Refusal
from launcher.clusters import liveness
from launcher.commands.arguments import add_overrides, parser_for, split_folder
from launcher.commands.hydra_callbacks import HydraCallbacks
from launcher.commands.launch import check_plans, launch, on_rank_zero, report_results
from launcher.commands.repeating import EarlierRun
from launcher.commands.replanning import enter_project
from launcher.commands.sweep import SweepJobs, job_number
from launcher.config.compose import Composer
from launcher.config.extension import as_the_sweep_had_it, axis_key, grid_from_jobs, grown
from launcher.config.overrides import GROUPS, Grid, cells_of, grid_of, key_of
from launcher.config.planning import draft_plan, unchecked_plan
from launcher.config.resumption import Resumption, merge_overrides
from launcher.records.folder import RunFolder
from launcher.records.outputs import claim, find, is_sweep, read_sweep
from launcher.records.plan import Plan
from launcher.records.private import value_at
from launcher.records.record import Observed
from launcher.records.search import is_search
from launcher.records.stored import load_plan, redacted
from launcher.reports.display import command_for, shown_path


def main(argv: list[str]) -> int:
    parser = parser_for("extend", __doc__, folder=True)
    add_overrides(parser)
    args = split_folder(parser.parse_intermixed_args(argv))
    return on_rank_zero(lambda: _extend(args))


def _extend(args: Namespace) -> Exit:
    folder, runs = find(args.dir)
    _check_request(folder, args.overrides)
    config_dir = args.config_dir and str(Path(args.config_dir).absolute())
    records = liveness.observe(runs)
    model = EarlierRun(_most_typical(runs, records))
    enter_project(model.run, None, offers_choice=False)
    hydra = model.plan.hydra
    composer = Composer(
        config_dir or _config_dir(hydra), hydra["job"].get("config_name"), model.snapshot
    )
    typed = [record.overrides for record in records]
    stored_grid = read_sweep(folder).grid or grid_from_jobs(typed)
    grid, for_new_jobs = grown(stored_grid, typed, grid_of(args.overrides, composer.loader))
    first = merge_overrides(cells_of(grid)[0], for_new_jobs)
    config = composer.compose([*hydra["overrides"].get("hydra", []), *first], RunMode.MULTIRUN)
    drafts = _new_jobs(SweepJobs(composer, config, folder), grid, for_new_jobs, runs, model)
    if not drafts:
        print(f"{shown_path(folder)} has all those jobs already.")
        for override in for_new_jobs:
            print(f"{override} is only for new jobs. To sweep its key, list several values.")
        return Exit.OK
    drafts[0].notices += model.code_notices("the sweep") + model.package_notices(drafts[0])
    plans, callbacks = check_plans(drafts, folder), HydraCallbacks(config)
    with ExitStack() as stack, callbacks.around(multirun=True):
        for plan in plans:  # against another command that is extending it
            stack.enter_context(claim(plan.run.path, may_rename=False))
        print(f"adding {len(plans)} job{'s' * (len(plans) > 1)} to {len(runs)}")
        if not launch(plans, folder, callbacks, grid=grid):
            return Exit.OK
        return report_results(folder, judged=[plan.run.path for plan in plans])


def _check_request(folder: Path, overrides: list[str]) -> None:
    name = shown_path(folder)
    if is_search(folder):
        more = f"{command_for('resume', folder)} hydra.sweeper.n_trials=N"
        raise Refusal(f"{name} is a search, which chooses its own values.\nFor more trials: {more}")
    if not is_sweep(folder):
        raise Refusal(
            f"{name} is one run, and not a sweep.\nGive a sweep's folder, or repeat it with other "
            f"values: {command_for('rerun', folder)} {' '.join(overrides)}"
        )
    if not overrides:
        raise Refusal(
            "extend needs the values to add.\nGive them as for a sweep, such as seed=0,1,2."
        )
    for key in (key for key in map(key_of, overrides) if key.startswith("hydra")):
        raise Refusal(f"extend cannot change {key}: the new jobs join the sweep as it is.")


def _most_typical(runs: list[RunFolder], records: list[Observed]) -> RunFolder:
    """A job with the code that most of the results come from, and with the fewest resumes."""
    readable = [
        (run, record) for run, record in zip(runs, records, strict=True) if not record.damaged
    ]
    if len(readable) < len(runs):
        raise Refusal(next(record.error for record in records if record.damaged))

    def code(record: Observed) -> str | None:
        return record.code[-1]["snapshot"] if record.code else None

    votes = Counter(code(record) for record in records if record.state == "completed")
    return max(
        readable,
        key=lambda job: (votes[code(job[1])], bool(job[1].started), -len(job[1].overrides)),
    )[0]


def _config_dir(hydra: dict[str, Any]) -> str | None:
    """The `--config-dir` that the sweep began with, if it is still there."""
    sources = hydra["runtime"].get("config_sources") or []
    paths = (each["path"] for each in sources if each["provider"] == "command-line")
    return next((path for path in paths if Path(path).is_dir()), None)


def _new_jobs(
    jobs: SweepJobs, grid: Grid, for_new_jobs: list[str], runs: list[RunFolder], model: EarlierRun
) -> list[Plan]:
    """Draft the cells that no job has, however their values are spelled, or left to a default."""
    keys = [axis_key(axis) for axis in grid if len(axis) > 1]
    plans = [load_plan(run.path) for run in runs]
    as_typed = {_typed(plan.overrides, keys) for plan in plans}
    as_values = [_values(plan, keys) for plan in plans]
    # The numbers of deleted jobs are not given out again.
    number = max(len(read_sweep(jobs.folder).jobs), 1 + max(map(job_number, plans)))
    stored = Resumption(jobs.composer, []).of(model.run)
    folded = reduce(
        lambda earlier, each: merge_overrides(earlier, [each]), stored.overrides, list[str]()
    )
    twin, _ = jobs.resolve(job_number(model.plan), folded)
    drafts = []
    for cell in (cell for cell in cells_of(grid) if _typed(cell, keys) not in as_typed):
        job, folder = jobs.resolve(number, merge_overrides(cell, for_new_jobs))
        job = as_the_sweep_had_it(job, twin, copy.deepcopy(stored))
        if (values := _values(unchecked_plan(job, folder), keys)) not in as_values:
            as_values.append(values)
            drafts.append(model.pinned(draft_plan(job, folder)))
            number += 1
    return drafts


def _typed(overrides: list[str], keys: list[str]) -> tuple[str | None, ...]:
    first = {key_of(each): each.lstrip("+") for each in reversed(overrides)}
    return tuple(map(first.get, keys))


def _values(plan: Plan, keys: list[str]) -> list[Any]:
    config = redacted(plan).asked
    return [plan.choices.get(k) if k in GROUPS else value_at(config, [*k.split(".")]) for k in keys]
