"""Hydra loads launchers from this namespace only. This one passes a sweeper's jobs back to us."""

from collections.abc import Sequence
from typing import Any

from hydra.core.utils import JobReturn
from hydra.plugins.launcher import Launcher


class ClusterLauncher(Launcher):
    """Hands each batch of jobs to the command, which passes itself as the task function."""

    def setup(self, *, task_function: Any, **_: Any) -> None:
        self._run_batch = task_function

    def launch(
        self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int
    ) -> Sequence[JobReturn]:
        results: Sequence[JobReturn] = self._run_batch(job_overrides, initial_job_idx)
        return results
