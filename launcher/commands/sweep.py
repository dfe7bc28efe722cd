"""A grid of jobs, checked whole before it starts. A search composes its trials the same way."""

from collections.abc import Sequence
from pathlib import Path

from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from launcher.base.errors import Exit, Refusal
from launcher.commands.hydra_callbacks import HydraCallbacks
from launcher.commands.launch import checked, conclude, launch
from launcher.config.compose import Composer
from launcher.config.continuation import job_of
from launcher.config.errors import explained
from launcher.config.overrides import expand
from launcher.config.planning import draft_plan
from launcher.config.variants import Variants
from launcher.runs.interpolation import written
from launcher.runs.plan import Plan
from launcher.targets import escaped


def sweep(composer: Composer, config: DictConfig, folder: Path) -> Exit:
    jobs, callbacks = Jobs(composer, config, folder), HydraCallbacks(config)
    with explained():
        listed = [f"{key}={value}" for key, value in (config.hydra.sweeper.params or {}).items()]
    grid = expand([*listed, *jobs.typed], composer.loader)
    plans = checked([jobs.draft(number, job) for number, job in enumerate(grid)], folder)
    with callbacks.around(multirun=True):
        return conclude(folder) if launch(plans, folder, callbacks, earlier=[]) else Exit.OK


class Jobs:
    """Composes the jobs of one sweep, and gives each a folder of its own."""

    def __init__(self, composer: Composer, config: DictConfig, folder: Path) -> None:
        self.composer = composer
        self.config = config
        self.folder = folder
        typed = written(config.hydra.overrides)
        self.typed: list[str] = typed["task"]
        self._for_hydra: list[str] = typed["hydra"]
        self._variants = Variants(composer)
        self._numbers: dict[Path, int] = {}

    def draft(self, number: int, overrides: Sequence[str]) -> Plan:
        config = self._variants.compose([*self._for_hydra, *overrides])
        with explained():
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
        return draft_plan(job_of(self.composer, config, folder), folder)
