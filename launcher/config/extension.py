"""Work out the grid of a sweep that gains values, and the configs of its new jobs."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import reduce
from itertools import chain, takewhile
from typing import Any

from launcher.config.overrides import GROUPS, Grid, check_job_count, key_of
from launcher.config.resolving import ResolvedJob
from launcher.config.resumption import merge_overrides
from launcher.records.private import Keys, value_at, with_values_at
from launcher.records.roles import decides_training


def grid_from_jobs(jobs: Sequence[list[str]]) -> Grid | None:
    """The grid of a sweep that has not stored one. Its jobs' overrides begin with the same keys.

    None if the jobs fill less than half of it, as the trials of a search do.
    """
    alike = takewhile(lambda each: len(set(map(key_of, each))) == 1, zip(*jobs, strict=False))
    grid = list({key_of(each[0]): list(dict.fromkeys(each)) for each in alike}.values())
    return grid if math.prod(map(len, grid)) <= 2 * len(jobs) else None


def axis_key(axis: list[str]) -> str:
    return key_of(max(axis, key=len))


def in_effect(overrides: list[str], grid: Grid) -> list[str]:
    """A job's overrides, less those that its resumes have replaced."""
    values = set(chain(*grid))
    first = list(takewhile(values.__contains__, dict.fromkeys(overrides)))
    later = overrides[len(first) :]
    return reduce(lambda earlier, each: merge_overrides(earlier, [each]), later, first)


def grown(
    grid: Grid, jobs: Sequence[list[str]], added: Grid, settings: Mapping[str, Any]
) -> tuple[Grid, list[str]]:
    """The grid with more values, and the overrides that are only for its new jobs.

    Those are the ones that give one value to a key of the execution which the sweep does not vary,
    such as `cluster=slurm`. What resumes have given to all the `jobs` becomes part of the grid.
    `settings` are those of any job.
    """
    axes, for_new_jobs = {axis_key(axis): list(axis) for axis in grid}, []
    latest = [{key_of(each): each for each in in_effect(job, grid)} for job in jobs]
    for key in [key for key in {**axes, **latest[0]} if len(axes.get(key, ())) < 2]:
        if (found := {each.get(key) for each in latest}) == {None}:
            del axes[key]
        elif len(found) == 1:
            axes[key] = [latest[0][key]]
    for values in added:
        axis = axes.get(key := axis_key(values), [""])
        new = [_spelled_like(axis, value) for value in values]
        if len(new) == len(axis) == 1 and not decides_training(key, settings):
            for_new_jobs += new
        else:
            axes[key] = list(dict.fromkeys([*axis, *new]))
    check_job_count(math.prod(map(len, axes.values())))
    return list(axes.values()), for_new_jobs


def _spelled_like(axis: list[str], override: str) -> str:
    """A key that the sweep has added with `+` needs that again."""
    is_added = any(each.startswith("+") for each in axis)
    return f"++{override}" if is_added and override[0] not in "+~" else override


def as_the_sweep_had_it(new: ResolvedJob, twin: ResolvedJob, stored: ResolvedJob) -> ResolvedJob:
    """A new job's config, in which all that does not follow from its own overrides is as `stored`.

    `stored` is one of the sweep's jobs, and `twin` is what its overrides compose today. The two
    differ where a default, a variable, `--config-dir` or a revision on the hub has changed since.
    """
    merged = {
        name: _merged(*(getattr(job, name) for job in (new, twin, stored)))
        for name in ("config", "deferred", "environment")
    }
    # A value that is typed for this job stands, even if it happens to be today's default.
    own = {key_of(each) for each in new.overrides if each not in twin.overrides}
    paths: list[Keys] = [[*key.split(".")] for key in own.difference(GROUPS)]
    config = merged["config"] = with_values_at(
        merged["config"], ((p, value_at(new.config, p)) for p in paths)
    )
    kept = [
        each
        for each in stored.private
        if each not in new.private
        and value_at(config, each.path) == value_at(stored.config, each.path)
    ]
    return replace(new, **merged, private=[*new.private, *kept])


def _merged(new: Any, twin: Any, stored: Any) -> Any:
    """A three-way merge, with `twin` as the common ancestor. A conflict goes to `new`."""
    if new == twin:
        return stored
    are_nodes = all(isinstance(each, dict) for each in (new, twin, stored))
    if not are_nodes or new.get("_target_") != twin.get("_target_"):
        return new
    gone = {key: value for key, value in stored.items() if key not in twin}
    return gone | {
        key: _merged(value, twin[key], stored[key]) if key in twin and key in stored else value
        for key, value in new.items()
    }
