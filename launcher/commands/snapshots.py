"""Give every run a snapshot of its code, and list the files that differ when it is continued."""

import os
import subprocess
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from launcher.base.errors import some
from launcher.checkpoints import manifest
from launcher.clusters.base import Cluster
from launcher.clusters.snapshot import ProjectCode, next_snapshot
from launcher.config.continuation import run_containing
from launcher.records.code import changed_files, snapshot_of
from launcher.records.plan import Plan
from launcher.records.reading import DamagedFile


def with_snapshots(plans: list[Plan], folder: Path, cluster: Cluster) -> list[Plan]:
    """The plans of one command, each with the snapshot that holds its code.

    A cluster that queues jobs takes the snapshot itself, as it submits them. Otherwise it is taken
    here, and a sweep's jobs run from it, so that an edit cannot come between two of them.
    """
    new, compare = next_snapshot(folder), cache(changed_files)
    loaded_snapshot = cache(_loaded_snapshot)
    kept, is_needed = [], False
    for plan in plans:
        own = Path(plan.snapshot) if plan.snapshot else None
        last = None if own else _last_snapshot(plan)
        load = None if plan.resumed else plan.checkpoint.load
        earlier = loaded_snapshot(load) if load else last
        changed = compare(earlier, Path(plan.cwd)) if earlier else []
        if changed:
            since = f"{load} was trained" if load else "this run last trained"
            note = f"the code has changed since {since}, in {some(changed)}."
            plan = replace(plan, notices=[*plan.notices, f"{note} It goes on with today's."])
        snapshot = own or (last if last and not changed else new)
        is_needed |= snapshot == new
        version = {"snapshot": os.path.relpath(snapshot, plan.folder), **git_state(plan.cwd)}
        runs_from_it = cluster.runs_here and len(plans) > 1
        source = str(snapshot) if runs_from_it else plan.snapshot
        kept.append(replace(plan, code=version, snapshot=source))
    if is_needed and cluster.runs_here:
        ProjectCode(Path(plans[0].cwd)).keep_code(new)
    return kept


def _last_snapshot(plan: Plan) -> Path | None:
    if plan.resumed:
        with suppress(DamagedFile):
            return snapshot_of(plan.run.path, plan.run.load().code, step=None)
    return None


def _loaded_snapshot(load: str) -> Path | None:
    """The code that trained the checkpoint of `checkpoint.load`, if its run still has that."""
    run = run_containing(path := Path(load))
    step = manifest.step_of(path) if path in manifest.newest_first(run.checkpoints) else None
    with suppress(DamagedFile):
        return snapshot_of(run.path, run.load().code, step)
    return None


@cache
def git_state(folder: str) -> dict[str, Any]:
    """The commit that a folder is at and whether it has uncommitted changes, for the record."""
    with suppress(OSError, subprocess.SubprocessError):
        command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
        found = subprocess.check_output(
            command, cwd=folder, text=True, stderr=subprocess.DEVNULL, timeout=10
        )
        commit, _, dirty = found.strip().partition("-")
        return {"git_commit": commit, "git_dirty": bool(dirty)}
    return {"git_commit": None, "git_dirty": None}
