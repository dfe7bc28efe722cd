"""Give a sweep more values, as in seed=0,1,2,3. Only new jobs run, with the sweep's code."""

import copy
from argparse import Namespace
from collections import Counter
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from typing import Any

from hydra.types import RunMode

from launcher.base.errors import Exit, Refusal
from launcher.commands.arguments import add_overrides, parser_for, split_folder
from launcher.commands.hydra_callbacks import HydraCallbacks
from launcher.commands.launch import check_plans, launch, on_rank_zero, report_results
from launcher.commands.repeating import EarlierRun, grid_of_sweep
from launcher.commands.replanning import enter_project
from launcher.commands.sweep import SweepJobs, job_number
from launcher.config.compose import Composer
from launcher.config.extension import as_the_sweep_had_it, axis_key, grown, in_effect
from launcher.config.overrides import GROUPS, Grid, cells_of, grid_of, key_of
from launcher.config.planning import draft_plan, unchecked_plan
from launcher.config.resolving import ResolvedJob
from launcher.config.resumption import Resumption, merge_overrides
from launcher.records.outputs import claim, find, is_sweep, read_sweep
from launcher.records.plan import Plan, leaves
from launcher.records.private import value_at
from launcher.records.search import is_search
from launcher.records.stored import redacted
from launcher.reports.display import Display, command_for, shown_path


def main(argv: list[str]) -> int:
    parser = parser_for("extend", __doc__, folder=True)
    add_overrides(parser)
    args = split_folder(parser.parse_intermixed_args(argv))
    return on_rank_zero(lambda: _extend(args))


def _extend(args: Namespace) -> Exit:
    folder, runs = find(args.dir)
    _check_request(folder, args.overrides)
    config_dir = args.config_dir and str(Path(args.config_dir).absolute())
    earlier = _most_typical_first(list(map(EarlierRun, runs)))
    if (before := grid_of_sweep(folder, earlier)) is None:
        raise Refusal(
            f"the jobs of {shown_path(folder)} form no grid.\n"
            "Repeat those that you want with `rerun`, which takes other values."
        )
    typical, hydra = earlier[0], earlier[0].plan.hydra
    enter_project(typical.run, None, offers_choice=False)
    composer = Composer(
        config_dir or _config_dir(hydra), hydra["job"].get("config_name"), typical.snapshot
    )
    typed, added = (
        [each.record.overrides for each in earlier],
        grid_of(args.overrides, composer.loader),
    )
    grid, for_new_jobs = grown(before, typed, added, dict(leaves(typical.plan.asked)))
    first = merge_overrides(cells_of(grid)[0], for_new_jobs)
    config = composer.compose([*hydra["overrides"].get("hydra", []), *first], RunMode.MULTIRUN)
    new_jobs = _NewJobs(SweepJobs(composer, config, folder), before, grid, earlier)
    if not (drafts := new_jobs.draft(for_new_jobs)):
        print(f"{shown_path(folder)} has all those jobs already.")
        for override in for_new_jobs:
            print(f"{override} is only for new jobs. To sweep its key, list several values.")
        return Exit.OK
    drafts[0].notices += typical.code_notices("the sweep") + typical.package_notices(drafts[0])
    drafts[0].notices += typical.resume_notices()
    plans, callbacks = check_plans(drafts, folder), HydraCallbacks(config)
    with ExitStack() as stack, callbacks.around(multirun=True):
        for plan in plans:  # against another command that is extending it
            stack.enter_context(claim(plan.run.path, may_rename=False))
        print(f"adding {len(plans)} job{'s' * (len(plans) > 1)} to {len(runs)}")
        display = Display({plan.run.path: new_jobs.label(plan) for plan in plans})
        if not launch(plans, folder, callbacks, grid=grid, display=display):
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


def _most_typical_first(earlier: list[EarlierRun]) -> list[EarlierRun]:
    """Those with the code that most of the results come from, and then with the fewest resumes."""
    votes = Counter(each.snapshot for each in earlier if each.record.state == "completed")
    return sorted(
        earlier, key=lambda e: (-votes[e.snapshot], not e.record.started, len(e.record.overrides))
    )


def _config_dir(hydra: dict[str, Any]) -> str | None:
    """The `--config-dir` that the sweep began with, if it is still there."""
    sources = hydra["runtime"].get("config_sources") or []
    paths = (each["path"] for each in sources if each["provider"] == "command-line")
    return next((path for path in paths if Path(path).is_dir()), None)


class _NewJobs:
    """Drafts the cells of `grid` that no earlier job has, each after the job most like it."""

    def __init__(
        self, jobs: SweepJobs, before: Grid, grid: Grid, earlier: list[EarlierRun]
    ) -> None:
        self._jobs, self._before, self._grid, self._earlier = jobs, before, grid, earlier
        self._keys = [axis_key(axis) for axis in grid if len(axis) > 1]
        self._cells = {each: self._typed(each.record.overrides) for each in earlier}
        self._resumption = Resumption(jobs.composer, [])
        self._then_and_now = cache(self._resolve)

    def draft(self, for_new_jobs: list[str]) -> list[Plan]:
        """A job has a cell however its values are spelled, and also if they were the defaults."""
        jobs, drafts, typed = self._jobs, [], set(self._cells.values())
        taken = [self._values(each.plan) for each in self._earlier]
        # The numbers of deleted jobs are not given out again.
        numbers = (job_number(each.plan) + 1 for each in self._earlier)
        number = max(len(read_sweep(jobs.folder).jobs), *numbers)
        for cell in (cell for cell in cells_of(self._grid) if self._typed(cell) not in typed):
            stored, twin = self._then_and_now(nearest := self._nearest(cell))
            job, folder = jobs.resolve(number, merge_overrides(cell, for_new_jobs))
            job = as_the_sweep_had_it(job, twin, copy.deepcopy(stored))
            if (values := self._values(unchecked_plan(job, folder))) not in taken:
                taken.append(values)
                drafts.append(nearest.pinned(draft_plan(job, folder), code_of=self._earlier[0]))
                number += 1
        return drafts

    def label(self, plan: Plan) -> str:
        name = plan.run.path.relative_to(self._jobs.folder)
        return " ".join([str(name), *filter(None, self._typed(plan.overrides))])

    def _nearest(self, cell: list[str]) -> EarlierRun:
        """The job with most of its options, and then with most of its values."""
        wanted = self._typed(cell)

        def likeness(job: EarlierRun) -> tuple[int, int]:
            pairs = zip(self._keys, wanted, self._cells[job], strict=True)
            same = [key for key, one, other in pairs if one == other]
            return sum(key in GROUPS for key in same), len(same)

        return max(self._earlier, key=likeness)

    def _resolve(self, job: EarlierRun) -> tuple[ResolvedJob, ResolvedJob]:
        """A job's stored config, and the one that its overrides give today."""
        stored = self._resumption.of(job.run)
        overrides = in_effect(stored.overrides, self._before)
        return stored, self._jobs.resolve(job_number(job.plan), overrides)[0]

    def _typed(self, overrides: list[str]) -> tuple[str | None, ...]:
        first = {key_of(each): each.lstrip("+") for each in reversed(overrides)}
        return tuple(map(first.get, self._keys))

    def _values(self, plan: Plan) -> list[Any]:
        """A key of a Lightning project's tree is not in the config, so what was typed counts."""
        config, choices = redacted(plan).asked, plan.choices
        if self._jobs.composer.uses_lightning_tree(plan.overrides):
            return list(self._typed(plan.overrides))
        return [
            choices.get(k) if k in GROUPS else value_at(config, [*k.split(".")]) for k in self._keys
        ]
