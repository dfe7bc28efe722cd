"""Sweeps: a grid, checked whole before it starts, or a search that a sweeper plugin leads."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hydra.core.plugins import Plugins
from hydra.core.utils import JobReturn, JobStatus
from hydra.types import HydraContext, RunMode
from omegaconf import DictConfig, OmegaConf, open_dict

from launcher.base.errors import Exit, Failure, Refusal, Unsupported, labelled
from launcher.clusters import liveness
from launcher.commands.callbacks import Callbacks
from launcher.commands.launch import checked, conclude, launch
from launcher.config.compose import Composer
from launcher.config.explaining import explained
from launcher.config.overrides import check_job_count, expand
from launcher.config.planning import checked_plan, draft_plan
from launcher.config.resolving import resolve
from launcher.reports import table
from launcher.runs.interpolation import written
from launcher.runs.plan import Plan
from launcher.runs.record import Record
from launcher.targets import escaped

# Where sweepers say which way to search, and the value that means downward.
_DIRECTIONS = {
    "direction": "minimize",
    "optim.maximize": False,
    "ax_config.experiment.minimize": True,
}


def sweep(composer: Composer, config: DictConfig, folder: Path) -> Exit:
    jobs, callbacks = _Jobs(composer, config, folder), Callbacks(config)
    if not config.hydra.sweeper["_target_"].endswith(".BasicSweeper"):
        search = _Search(jobs, callbacks)
        with callbacks.around(multirun=True):
            return search.run()
    with explained():
        listed = [f"{key}={value}" for key, value in (config.hydra.sweeper.params or {}).items()]
    grid = expand([*listed, *jobs.typed], composer.loader)
    plans = checked([jobs.draft(number, job) for number, job in enumerate(grid)], folder)
    with callbacks.around(multirun=True):
        return conclude(folder) if launch(plans, folder, callbacks, earlier=[]) else Exit.OK


class _Jobs:
    """Composes the jobs of one sweep, and gives each a folder of its own."""

    def __init__(self, composer: Composer, config: DictConfig, folder: Path) -> None:
        self.composer = composer
        self.config = config
        self.folder = folder
        typed = written(config.hydra.overrides)
        self.typed: list[str] = typed["task"]
        self._for_hydra: list[str] = typed["hydra"]
        self._folders: set[Path] = set()

    def draft(self, number: int, overrides: Sequence[str]) -> Plan:
        config = self.composer.compose([*self._for_hydra, *overrides])
        with explained():
            OmegaConf.copy_cache(self.config, config)  # one ${now:...} for the whole sweep
            config.hydra.mode, config.hydra.sweep.dir = RunMode.MULTIRUN, escaped(str(self.folder))
            config.hydra.job.num = config.hydra.job.id = number
            folder = (self.folder / str(config.hydra.sweep.subdir)).resolve()
        if folder in self._folders or self.folder.resolve() not in folder.parents:
            raise Refusal(
                f"hydra.sweep.subdir gives job {number} the folder {folder}.\n"
                "Each job needs its own, inside the sweep's: include ${hydra.job.num} in it."
            )
        self._folders.add(folder)
        folder = self.folder / folder.relative_to(self.folder.resolve())
        return draft_plan(resolve(config, folder), folder)


class _Halt(BaseException):
    """Ends a search from inside its sweeper, which would take an Exception for a failed trial."""


class _Search:
    """A sweep whose trials a sweeper plugin chooses, to minimise the final evaluation loss."""

    def __init__(self, jobs: _Jobs, callbacks: Callbacks) -> None:
        for key, downward in _DIRECTIONS.items():
            given = OmegaConf.select(OmegaConf.create(written(jobs.config.hydra.sweeper)), key)
            if given not in (None, downward, [downward]):
                raise Refusal(
                    f"hydra.sweeper.{key}={given} would search for the worst run: the objective is "
                    f"the final evaluation loss.\nUse hydra.sweeper.{key}={downward}."
                )
        self.jobs = jobs
        self.callbacks = callbacks
        self.started: list[Plan] = []
        self.losses: dict[Path, float] = {}
        self.stopped = False

    def run(self) -> Exit:
        config, folder = self.jobs.config, self.jobs.folder
        settings = config.hydra.sweeper
        check_job_count(settings.get("n_trials", 1))
        with open_dict(config):
            config.hydra.sweep.dir = escaped(str(folder))
            if settings.get("max_failure_rate") == 0:  # Optuna's default ends at the first failure
                settings.max_failure_rate = 1.0
        context = HydraContext(self.jobs.composer.loader, self.callbacks.hydra)
        run_batch: Any = self._run_batch  # ClusterLauncher calls it with a whole batch
        sweeper = Plugins.instance().instantiate_sweeper(
            hydra_context=context, task_function=run_batch, config=config
        )
        try:
            sweeper.sweep(self.jobs.typed)
        except _Halt:
            if not self.stopped:
                return Exit.OK
        except ValueError as error:  # Optuna's, when no trial has a result or no range is valid
            if not self.started:
                raise Refusal(f"the search could run no trial: {error}") from None
            if self.losses:
                raise
        conclude(folder)
        if self.losses:
            self._name_best()
        return Exit.STOPPED if self.stopped else Exit.OK if self.losses else Exit.FAILED

    def _run_batch(self, batch: Sequence[Sequence[str]], first: int) -> list[JobReturn]:
        outcomes: dict[int, float | Exception] = {}
        plans = {}
        for number, overrides in enumerate(batch, first):
            try:
                draft = self.jobs.draft(number, [*overrides, "cluster.wait=true"])
                plans[number] = checked_plan(draft)
            except Refusal as error:
                if not (self.started or plans or isinstance(error, Unsupported)):
                    raise  # most likely a typing mistake, which every trial would share
                print(labelled(f"trial {number} is refused", error))
                outcomes[number] = error
        if plans:
            earlier = [plan.run.path for plan in self.started]
            if not launch(list(plans.values()), self.jobs.folder, self.callbacks, earlier=earlier):
                raise _Halt  # a dry run
            self.started += plans.values()
            records = liveness.observe([plan.run for plan in plans.values()])
            for (number, plan), record in zip(plans.items(), records, strict=True):
                outcomes[number] = self._objective(plan, record)
            if self.stopped:
                raise _Halt
        return [_as_hydra_result(outcomes[number]) for number in sorted(outcomes)]

    def _objective(self, plan: Plan, record: Record) -> float | Exception:
        self.stopped |= record.state == "stopped"
        if record.state != "completed":
            return Failure(table.note(record) or record.state)
        if "eval_loss" not in record.metrics:
            raise Failure(
                "a search minimises the evaluation loss, and the recipe has no eval_data()."
            )
        if (loss := record.metrics["eval_loss"]) is None:
            return Failure("the evaluation loss is not finite")
        self.losses[plan.run.path] = loss
        return float(loss)

    def _name_best(self) -> None:
        varied = table.varied([plan.overrides for plan in self.started])
        best = min(self.losses, key=self.losses.__getitem__)
        values = varied[[plan.run.path for plan in self.started].index(best)]
        loss = table.cell(self.losses[best])
        print(f"best: job {best.name}, eval_loss {loss}, {table.label(values)}")


def _as_hydra_result(outcome: float | Exception) -> JobReturn:
    result = JobReturn(
        status=JobStatus.FAILED if isinstance(outcome, Exception) else JobStatus.COMPLETED
    )
    result.return_value = outcome
    return result
