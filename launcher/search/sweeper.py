"""The `hydra.sweeper.*` keys of `hydra/sweeper=optuna`."""

import random
from dataclasses import dataclass
from typing import Annotated, Literal

from annotated_types import Ge
from omegaconf import DictConfig, OmegaConf

from launcher.base.errors import Refusal
from launcher.base.libraries import require
from launcher.base.notices import notice
from launcher.config.errors import readable_errors
from launcher.config.overrides import check_job_count
from launcher.records.interpolation import plain
from launcher.records.settings import TrainSettings, declared
from launcher.targets import Factory, Target
from launcher.values import Count


@dataclass(frozen=True)
class OptunaSweeper:
    """A search's settings. docs/reference/config.md says what each means."""

    sampler: Factory
    n_trials: Count = 20
    n_jobs: Count | None = None
    pruner: Literal["asha", "median"] | None = None
    reduction_factor: Annotated[int, Ge(2)] = 3
    min_evaluations: Count | None = None
    direction: Literal["minimize", "maximize"] | None = None
    storage: str | None = None
    study_name: str | None = None

    @classmethod
    def of(cls, config: DictConfig, *, is_stored: bool) -> "OptunaSweeper":
        """A search that `is_stored` may have keys of the plugin that ran it until release 0.2."""
        with readable_errors():
            node = plain(config.hydra.sweeper)
        if not (target := str(node.pop("_target_"))).endswith(f".{cls.__name__}"):
            raise Refusal(f"the sweeper {target} is not supported.\nUse hydra/sweeper=optuna.")
        require("hydra/sweeper=optuna", "optuna", ">=5")
        node.pop("params", None)  # they are read with the command line's overrides
        for key in node.keys() - declared(cls).keys() if is_stored else ():
            if node.pop(key):
                notice(f"hydra.sweeper.{key} no longer applies.")
        node["_target_"] = f"{__name__}.{cls.__name__}"
        sweeper = Target(key="hydra.sweeper", node=node).build(cls)
        check_job_count(sweeper.n_trials)
        return sweeper

    def check_direction(self, objective: TrainSettings) -> None:
        wanted = f"{objective.direction}imize"
        if self.direction not in (None, wanted):
            raise Refusal(
                f"hydra.sweeper.direction={self.direction} would search for the worst run: the "
                f"objective is {objective.monitor}.\nUse hydra.sweeper.direction={wanted}, or say "
                "what to search for with train.monitor and train.monitor_mode."
            )


def seed_overrides(config: DictConfig) -> list[str]:
    """An override that gives an unseeded sampler a seed, so that a resume can replay it."""
    is_unset = OmegaConf.select(config, "hydra.sweeper.sampler.seed", default=0) is None
    return [f"hydra.sweeper.sampler.seed={random.SystemRandom().randrange(1 << 31)}"] * is_unset
