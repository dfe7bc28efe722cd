"""Run a grid sweep. Every job is checked before the first one starts."""

from collections.abc import Sequence
from pathlib import Path

from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from launcher.base.errors import Exit, Refusal
from launcher.commands.hydra_callbacks import HydraCallbacks
from launcher.commands.launch import check_plans, launch, report_results
from launcher.config.compose import Composer
from launcher.config.continuation import resolve_job
from launcher.config.errors import readable_errors
from launcher.config.overrides import cells_of, grid_of
from launcher.config.planning import draft_plan
from launcher.config.resolving import ResolvedJob
from launcher.config.variants import SweepComposer
from launcher.records.interpolation import written
from launcher.records.plan import Plan
from launcher.targets import escaped


def sweep(composer: Composer, config: DictConfig, folder: Path) -> Exit:
    jobs, callbacks = SweepJobs(composer, config, folder), HydraCallbacks(config)
    grid = grid_of(jobs.swept(), composer.loader)
    plans = check_plans([jobs.draft(n, cell) for n, cell in enumerate(cells_of(grid))], folder)
    with callbacks.around(multirun=True):
        return report_results(folder) if launch(plans, folder, callbacks, grid=grid) else Exit.OK


def job_number(plan: Plan) -> int:
    """A job's `hydra.job.num`. Release 0.1 kept it only as the name of the job's folder."""
    name = plan.run.path.name
    return int(plan.hydra["job"].get("num", name if name.isdigit() else 0))


class SweepJobs:
    """Drafts the plans of one sweep's or search's jobs, each with a folder of its own."""

    def __init__(self, composer: Composer, config: DictConfig, folder: Path) -> None:
        self.composer = composer
        self.config = config
        self.folder = folder
        typed = written(config.hydra.overrides)
        self._typed: list[str] = typed["task"]
        self._for_hydra: list[str] = typed["hydra"]
        self._variants = SweepComposer(composer)
        self._numbers: dict[Path, int] = {}

    def swept(self) -> list[str]:
        """The overrides of `hydra.sweeper.params`, and then those of the command line."""
        with readable_errors():
            params = self.config.hydra.sweeper.get("params") or {}
            return [*(f"{key}={value}" for key, value in params.items()), *self._typed]

    def draft(self, number: int, overrides: Sequence[str]) -> Plan:
        return draft_plan(*self.resolve(number, overrides))

    def resolve(self, number: int, overrides: Sequence[str]) -> tuple[ResolvedJob, Path]:
        config = self._variants.compose([*self._for_hydra, *overrides])
        with readable_errors():
            OmegaConf.copy_cache(self.config, config)  # one ${now:...} for the whole sweep
            config.hydra.mode, config.hydra.sweep.dir = RunMode.MULTIRUN, escaped(str(self.folder))
            config.hydra.job.num = config.hydra.job.id = number
            folder = (self.folder / str(config.hydra.sweep.subdir)).resolve()
        if (
            self._numbers.setdefault(folder, number) != number
            or self.folder.resolve() not in folder.parents
        ):
            raise Refusal(
                f"hydra.sweep.subdir gives job {number} the folder {folder}.\n"
                "Each job needs its own, inside the sweep's: include ${hydra.job.num} in it."
            )
        folder = self.folder / folder.relative_to(self.folder.resolve())
        return resolve_job(self.composer, config, folder), folder
