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
from launcher.config.overrides import expand
from launcher.config.planning import draft_plan
from launcher.config.variants import SweepComposer
from launcher.records.interpolation import written
from launcher.records.plan import Plan
from launcher.targets import escaped


def sweep(composer: Composer, config: DictConfig, folder: Path) -> Exit:
    jobs, callbacks = SweepJobs(composer, config, folder), HydraCallbacks(config)
    with readable_errors():
        listed = [f"{key}={value}" for key, value in (config.hydra.sweeper.params or {}).items()]
    grid = expand([*listed, *jobs.typed], composer.loader)
    plans = check_plans([jobs.draft(number, job) for number, job in enumerate(grid)], folder)
    with callbacks.around(multirun=True):
        return report_results(folder) if launch(plans, folder, callbacks, earlier=[]) else Exit.OK


class SweepJobs:
    """Drafts the plans of one sweep's or search's jobs, each with a folder of its own."""

    def __init__(self, composer: Composer, config: DictConfig, folder: Path) -> None:
        self.composer = composer
        self.config = config
        self.folder = folder
        typed = written(config.hydra.overrides)
        self.typed: list[str] = typed["task"]
        self._for_hydra: list[str] = typed["hydra"]
        self._variants = SweepComposer(composer)
        self._numbers: dict[Path, int] = {}

    def draft(self, number: int, overrides: Sequence[str]) -> Plan:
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
        return draft_plan(resolve_job(self.composer, config, folder), folder)
