"""What `rerun` and `extend` share: new runs that must compare with an earlier one."""

from dataclasses import replace
from pathlib import Path

from launcher.base.errors import Refusal, some
from launcher.commands.sweep import job_number
from launcher.config.extension import grid_from_jobs
from launcher.config.overrides import Grid
from launcher.records.code import changed_files, last_snapshot
from launcher.records.folder import RunFolder
from launcher.records.outputs import read_sweep
from launcher.records.packages import changed_versions, has_package_list, versions_here, versions_of
from launcher.records.plan import Plan
from launcher.records.private import value_at
from launcher.records.stored import load_plan
from launcher.reports.display import shown_path

_MOST_PACKAGES = 30  # that a notice lists


class EarlierRun:
    """A training whose code, data and packages a new run is meant to have."""

    def __init__(self, run: RunFolder) -> None:
        self.run, self.record, self.plan = run, run.load(), load_plan(run.path)
        if self.plan.entry or self.plan.trial:
            raise Refusal(f"{shown_path(run.path)} is not a training.\nRun its command again.")
        self.snapshot = last_snapshot(run)

    def pinned(self, plan: Plan, code_of: "EarlierRun | None" = None) -> Plan:
        """The plan with this run's code, or another's, and the digests that its ranks must find."""
        code = code_of or self

        def is_same_file(name: str) -> bool:  # a key whose value is new names other data
            path: list[str | int] = [*name.split(".")]
            return bool(value_at(plan.asked, path) == value_at(self.plan.asked, path))

        return replace(
            plan,
            snapshot=str(code.snapshot) if code.snapshot else None,
            expected_data={
                k: v for k, v in (self.record.data_files or {}).items() if is_same_file(k)
            },
            expected_modules=code.record.modules,
        )

    def code_notices(self, whose: str) -> list[str]:
        if not self.snapshot:
            commit = f" Its commit was {self.record.git_commit}." * bool(self.record.git_commit)
            return [f"warning: {whose} has no copy of its code, so this uses today's.{commit}"]
        changed = changed_files(self.snapshot, Path.cwd())
        return [f"this uses the code of {whose}; {some(changed)} has changed since."] * bool(
            changed
        )

    def resume_notices(self) -> list[str]:
        changes = self.record.late_changes().items()
        late = [f"{' '.join(overrides)} at step {step}" for step, overrides in changes]
        late += [f"other code at step {version['step']}" for version in self.record.code[1:]]
        text = (
            f"warning: {shown_path(self.run.path)} was resumed with {', and '.join(late)}. "
            "A new run has that from the start, so their results can differ."
        )
        return [text] * bool(late)

    def package_notices(self, plan: Plan) -> list[str]:
        cluster = plan.settings.cluster
        if cluster.container or cluster.python:
            return [
                "the job has an environment of its own. Once it runs, `diff` compares its packages."
            ]
        then, now = versions_of(self.run, self.record), versions_here()
        changed = [
            f"{name} {then.get(name, '(none)')} -> {now.get(name, '(none)')}"
            for name in changed_versions(then, now, are_whole=has_package_list(self.run))
        ]
        return [f"these packages have changed: {some(changed, _MOST_PACKAGES)}."] * bool(changed)


def grid_of_sweep(folder: Path, jobs: list[EarlierRun]) -> Grid | None:
    """None if its jobs form no grid."""
    stored = read_sweep(folder).grid
    in_order = sorted(jobs, key=lambda job: job_number(job.plan))
    return grid_from_jobs([job.record.overrides for job in in_order]) if stored is None else stored
