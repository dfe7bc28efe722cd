"""The Hydra launcher plugin through which a sweeper, such as Optuna's, runs its trials.

It lives here because Hydra loads launchers only from the `hydra_plugins` namespace.
"""

from collections.abc import Sequence
from typing import Any

from hydra.core.utils import JobReturn
from hydra.plugins.launcher import Launcher


class ClusterLauncher(Launcher):
    """Passes each batch of jobs to the task function, which the search command supplies."""

    def setup(self, *, task_function: Any, **_: Any) -> None:
        self._run_batch = task_function

    def launch(
        self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int
    ) -> Sequence[JobReturn]:
        results: Sequence[JobReturn] = self._run_batch(job_overrides, initial_job_idx)
        return results
