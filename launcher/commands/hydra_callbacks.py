"""Hydra's callbacks. They run in the command's own process, also for jobs that run elsewhere."""

from collections.abc import Iterator
from contextlib import contextmanager

from hydra.core.utils import JobReturn, JobStatus
from omegaconf import DictConfig, OmegaConf

from launcher.base.errors import Failure
from launcher.clusters.base import JobEvents
from launcher.config import hydra_internals
from launcher.config.errors import readable_errors
from launcher.records.entering import job_config, set_hydra_config
from launcher.records.plan import Plan
from launcher.records.record import Record
from launcher.targets import escaped


class HydraCallbacks(JobEvents):
    """Calls the `hydra.callbacks` hooks at the start and end of one command and its jobs."""

    def __init__(self, config: DictConfig) -> None:
        self._config = config
        with readable_errors():
            is_dry = config.get("dry_run") is True
            self.hydra = hydra_internals.Callbacks(None if is_dry else config)
        self._last = JobReturn()  # stays unknown if the command does not wait for its job

    @contextmanager
    def around(self, *, multirun: bool) -> Iterator[None]:
        about = {"config": self._config, "config_name": self._config.hydra.job.get("config_name")}
        (self.hydra.on_multirun_start if multirun else self.hydra.on_run_start)(**about)
        yield
        if multirun:
            self.hydra.on_multirun_end(**about)
        else:
            self.hydra.on_run_end(**about, job_return=self._last)

    def starting(self, plan: Plan) -> None:
        if self.hydra.callbacks:
            set_hydra_config(plan)
            self.hydra.on_job_start(job_config(plan), task_function=_run_by_the_ranks)

    def ended(self, plan: Plan, record: Record) -> None:
        if not self.hydra.callbacks:
            return
        set_hydra_config(plan)
        config, completed = job_config(plan), record.is_finished
        self._last = JobReturn(
            overrides=plan.overrides,
            cfg=OmegaConf.create(escaped(plan.asked)),
            hydra_cfg=OmegaConf.masked_copy(config, "hydra"),
            working_dir=plan.cwd,
            task_name=config.hydra.job.name,
            status=JobStatus.COMPLETED if completed else JobStatus.FAILED,
        )
        self._last.return_value = (
            record.metrics if completed else Failure(record.error or record.state)
        )
        self.hydra.on_job_end(config, self._last)


def _run_by_the_ranks(config: DictConfig) -> None:
    raise Failure("a callback cannot call the task function: a job runs in processes of its own.")
