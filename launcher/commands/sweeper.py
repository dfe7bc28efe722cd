"""Configure and run the Hydra sweeper plugin, such as Optuna's, that proposes a search's trials."""

import random
from collections.abc import Callable, Sequence
from typing import Any

from hydra.core.plugins import Plugins
from hydra.core.utils import JobReturn, JobStatus
from hydra.types import HydraContext
from omegaconf import DictConfig, OmegaConf, open_dict

from launcher.base.errors import Refusal
from launcher.commands.hydra_callbacks import HydraCallbacks
from launcher.commands.sweep import SweepJobs
from launcher.config.overrides import check_job_count, normalise, parse
from launcher.records.interpolation import written
from launcher.records.settings import TrainSettings, annotation_of
from launcher.targets import convert, escaped

TrialResult = float | Exception  # a trial's `train.monitor`, or why it has none

# Each sweeper's key for the direction, with its values for minimising and for maximising.
_DIRECTIONS = {
    "direction": ("minimize", "maximize"),
    "optim.maximize": (False, True),
    "ax_config.experiment.minimize": (True, False),
}
_SEEDS = ("sampler.seed", "optim.seed")
_TOTALS = ("n_trials", "optim.budget", "ax_config.max_trials")


def _settings(config: DictConfig) -> DictConfig:
    """A copy of the sweeper's config outside struct mode, so that any key can be looked up."""
    return OmegaConf.create(written(config.hydra.sweeper))


def monitor_settings(config: DictConfig) -> TrainSettings:
    """The `train.monitor` and `train.monitor_mode` that define the search's objective."""
    keys = ("monitor", "monitor_mode")
    given = {
        key: convert(f"train.{key}", config.train[key], annotation_of(f"train.{key}"))
        for key in keys
    }
    return TrainSettings(**given)


def _directions(config: DictConfig) -> dict[str, Any]:
    """The values by which the sweeper's own keys would follow `train.monitor_mode`."""
    is_upward = monitor_settings(config).direction == "max"
    known = [key for key in _DIRECTIONS if OmegaConf.select(_settings(config), key) is not None]
    return {key: _DIRECTIONS[key][is_upward] for key in known}


def check_sweeper(config: DictConfig) -> None:
    """Refuse a direction that contradicts the objective, Optuna's storage, and too many trials."""
    for key, wanted in _directions(config).items():
        given = OmegaConf.select(_settings(config), key)
        downward = _DIRECTIONS[key][0]  # which is every sweeper's default, and so says nothing
        if given not in (wanted, [wanted], downward):
            raise Refusal(
                f"hydra.sweeper.{key}={given} would search for the worst run: the objective is "
                f"{monitor_settings(config).monitor}.\nUse hydra.sweeper.{key}={wanted}, or say "
                "what to search for with train.monitor and train.monitor_mode."
            )
    if OmegaConf.select(_settings(config), "storage") and _is_optuna(config):
        raise Refusal(
            "hydra.sweeper.storage does not work: the sweeper needs Optuna 2, whose database code "
            "fails with today's libraries.\nLeave it out. The search's folder keeps the trials, "
            "and `resume` continues it."
        )
    check_job_count(total_trials(config) or 1)


def _is_optuna(config: DictConfig) -> bool:
    return str(config.hydra.sweeper["_target_"]).endswith("OptunaSweeper")


def _range_as_choice(override: str) -> str:
    """Optuna's grid leaves out the last value of a range, so it gets the values as a list."""
    if not (parsed := parse(normalise(override, sweeping=True))).is_range_sweep():
        return override
    return f"{parsed.get_key_element()}=choice({','.join(parsed.sweep_string_iterator())})"


def total_trials(config: DictConfig) -> int | None:
    counts = (OmegaConf.select(config, f"hydra.sweeper.{key}") for key in _TOTALS)
    return next(filter(None, counts), None)


def seed_overrides(config: DictConfig) -> list[str]:
    """Overrides that give an unseeded sweeper a seed, so that a resume can replay its choices."""
    unset = (key for key in _SEEDS if OmegaConf.select(_settings(config), key, default=0) is None)
    return [f"hydra.sweeper.{key}={random.SystemRandom().randrange(1 << 31)}" for key in unset]


def run_sweeper(
    jobs: SweepJobs,
    callbacks: HydraCallbacks,
    run_trials: Callable[[list[list[str]]], list[TrialResult]],
) -> None:
    """Run the sweeper, which calls `run_trials` with each batch of trials that it proposes."""
    config, settings = jobs.config, jobs.config.hydra.sweeper
    with open_dict(config):
        config.hydra.sweep.dir = escaped(str(jobs.folder))
        for key, direction in _directions(config).items():
            OmegaConf.update(settings, key, direction, merge=False)
        if settings.get("max_failure_rate") == 0:  # Optuna's default ends at the first failure
            settings.max_failure_rate = 1.0
        typed = jobs.typed
        if _is_optuna(config) and str(settings.sampler["_target_"]).endswith("GridSampler"):
            typed = list(map(_range_as_choice, typed))
            for key, value in (settings.params or {}).items():
                settings.params[key] = _range_as_choice(f"{key}={value}").partition("=")[2]

    def run_batch(batch: Sequence[Sequence[str]], first: int) -> list[JobReturn]:
        return list(map(_as_hydra_result, run_trials(list(map(list, batch)))))

    task: Any = run_batch  # ClusterLauncher calls it with a whole batch
    context = HydraContext(jobs.composer.loader, callbacks.hydra)
    plugin = Plugins.instance().instantiate_sweeper(
        hydra_context=context, task_function=task, config=config
    )
    plugin.sweep(typed)


def _as_hydra_result(outcome: TrialResult) -> JobReturn:
    result = JobReturn(
        status=JobStatus.FAILED if isinstance(outcome, Exception) else JobStatus.COMPLETED
    )
    result.return_value = outcome
    return result
