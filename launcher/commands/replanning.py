"""Plan stored runs again, for `resume` of a run, a sweep or a search."""

import os
import sys
from dataclasses import replace
from functools import cache
from pathlib import Path

from launcher.base.errors import Refusal, labelled
from launcher.base.notices import collecting, notice
from launcher.checkpoints import manifest
from launcher.clusters.snapshot import renew_launcher
from launcher.config.compose import Composer
from launcher.config.overrides import key_of
from launcher.config.planning import draft_plan
from launcher.config.resumption import Resumption, merge_overrides
from launcher.records.code import read_index
from launcher.records.folder import RunFolder
from launcher.records.metrics import read_rows
from launcher.records.plan import Plan, Resumed
from launcher.records.record import Observed
from launcher.records.search import is_search
from launcher.records.stored import load_plan

Job = tuple[RunFolder, Observed]
_KEYS_THAT_REOPEN = ("train.steps", "train.epochs", "train.patience", "checkpoint.export")


def has_more_to_do(record: Observed, overrides: list[str]) -> bool:
    """Whether a run is unfinished, or the overrides give a completed one more work."""
    keys = set(map(key_of, merge_overrides(record.pending_overrides or [], overrides)))
    return record.state != "completed" or not keys.isdisjoint(_KEYS_THAT_REOPEN)


def enter_project(run: RunFolder, chosen: str | None, *, offers_choice: bool = True) -> None:
    """Change to the run's project folder, for its relative paths, modules and conf/."""
    here, started_in = Path.cwd(), Path(load_plan(run.path).cwd)
    if chosen and not Path(chosen).is_dir():
        raise Refusal(f"--project {chosen} is not a folder.")
    project = Path(chosen).resolve() if chosen else _project_around(run, started_in) or started_in
    if not project.is_dir():
        project = here
    if project != started_in:
        print(labelled("notice", f"the run began in {started_in}, and goes on in {project}."))
    elif not here.is_relative_to(project):
        advice = " For those of another folder, add --project DIR." * offers_choice
        print(labelled("notice", f"the code and relative paths are those of {project}.{advice}"))
    os.chdir(project)
    if project != here:  # Python has put the folder of the command first
        sys.path[:] = [str(project), *(p for p in sys.path if p not in ("", str(here)))]


def _project_around(run: RunFolder, started_in: Path) -> Path | None:
    """The copy of the project that a run is in, if the two were copied or moved together."""
    planned, now = run.planned_in(), run.path.resolve()
    if not planned.is_relative_to(started_in):
        return None
    way = Path(os.path.normpath(planned.relative_to(started_in))).parts
    for folder in (Path(os.path.normpath(run.path)), now):  # outputs/ may be a link to scratch
        if way and folder.parts[-len(way) :] == way:
            project = folder.parents[len(way) - 1]
            # A backup of outputs/ alone is laid out the same, but has nothing else of the project.
            names = {path.name for path in project.iterdir()} - {way[0]}
            if any((started_in / name).exists() or not started_in.exists() for name in names):
                return project.resolve()
    return None


def replan(
    jobs: list[Job], composer: Composer, overrides: list[str], *, keeps_rerun_code: bool = True
) -> list[Plan]:
    """Draft plans that continue the jobs, with the overrides of resumes that never started."""
    resumption = cache(lambda *overrides: Resumption(composer, list(overrides)))
    drafts = []
    for run, record in jobs:
        pending = record.pending_overrides or []
        merged = merge_overrides(pending, overrides)
        with collecting([]) as notices:
            _check_checkpoints(run, record)
            if kept := [
                override for override in merged if override in pending and override not in overrides
            ]:
                notice(f"an earlier resume never started, so this one keeps its {' '.join(kept)}")
        draft = draft_plan(resumption(*merged).of(run), run.path)
        state = "stopped" if record.damaged else record.state
        resumed = Resumed(state, record.restarts, pending, merged)
        notices += draft.notices
        if snapshot := _snapshot_to_keep(run, record, keeps_rerun_code):
            if read_index(snapshot).launcher:
                renew_launcher(snapshot)
            draft = replace(draft, snapshot=str(snapshot))
        drafts.append(replace(draft, resumed=resumed, notices=notices))
    return drafts


def _snapshot_to_keep(run: RunFolder, record: Observed, keeps_rerun_code: bool) -> Path | None:
    """A rerun, a search's trials, and jobs that a sweep has yet to submit keep their first code."""
    if not (snapshot := load_plan(run.path).snapshot):
        return None
    kept = Path(os.path.normpath(run.path / os.path.relpath(snapshot, run.planned_in())))
    is_unsubmitted = record.state == "stopped" and not (record.job_id or record.started)
    is_kept = is_unsubmitted or is_search(kept.parents[1]) or (record.rerun_of and keeps_rerun_code)
    return kept if is_kept and kept.is_dir() else None


def _check_checkpoints(run: RunFolder, record: Observed) -> None:
    found = manifest.newest_first(run.checkpoints)
    if not found:
        # Without its record, nothing says whether a run that has logged steps ever saved them.
        logged = [row["step"] for row in read_rows(run.metrics)] if record.damaged else []
        run.check_not_lost(replace(record, saved_step=logged[-1]) if logged else record)
    elif (step := manifest.step_of(found[0])) < (record.saved_step or 0):
        notice(
            f"warning: the checkpoint of step {record.saved_step} is gone, so the run goes back to "
            f"step {step}."
        )
