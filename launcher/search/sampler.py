"""Propose a search's trials with Optuna.

The study is kept in memory. The trials' folders are the only record of their results, and a resume
fills a new study from those.
"""

import itertools
import math
import random
import warnings
from collections.abc import Iterator
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import optuna
from optuna.distributions import CategoricalDistribution
from optuna.trial import TrialState

from launcher.base.errors import Refusal
from launcher.base.libraries import require
from launcher.config.overrides import check_job_count
from launcher.search.space import Point, Space
from launcher.search.sweeper import OptunaSweeper

optuna.logging.set_verbosity(optuna.logging.WARNING)
warnings.filterwarnings("ignore", category=optuna.exceptions.ExperimentalWarning)


@dataclass(frozen=True)
class Outcome:
    """How a trial has ended, in costs, of which lower ones are better. With neither, it failed."""

    cost: float | None = None  # the mean over its seeds
    pruned_after: list[float] | None = None  # that of each of its evaluations


def is_grid(sweeper: OptunaSweeper) -> bool:
    return _kind(sweeper) is optuna.samplers.GridSampler


def _kind(sweeper: OptunaSweeper) -> Any:
    return getattr(sweeper.sampler, "func", sweeper.sampler)


class Sampler:
    """Trials are known by the search's own numbers, and may end in any order."""

    def __init__(self, sweeper: OptunaSweeper, space: Space) -> None:
        self.total = sweeper.n_trials
        self._sweeper, self._space = sweeper, space
        self._trials: dict[int, optuna.Trial] = {}
        self._cells: list[Point] | None = None  # what is left of a grid
        if is_grid(sweeper):  # Optuna's own goes by its trials' numbers, which a replay can shift
            self._cells = list(
                _shuffled_grid(space, getattr(sweeper.sampler, "keywords", {}).get("seed"))
            )
            self.total = min(self.total, len(self._cells))
        if _kind(sweeper) is optuna.samplers.CmaEsSampler:
            require("hydra/sweeper/sampler=cmaes", "cmaes")
        try:
            sampler = optuna.samplers.RandomSampler() if is_grid(sweeper) else sweeper.sampler()
        except (TypeError, ValueError) as error:
            raise Refusal(f"hydra.sweeper.sampler cannot be built: {error}") from None
        self._study = optuna.create_study(sampler=sampler)

    def ask(self, number: int) -> Point:
        if self._cells:
            self._study.enqueue_trial(self._cells.pop(0))
        trial = self._trials[number] = self._study.ask(self._space.dimensions)
        return trial.params

    def replay(self, number: int, point: Point | None) -> None:
        """Go over an earlier trial again, so that the sampler goes on as if it had never stopped.

        It proposes something else if results have changed, or came in another order. That proposal
        is then dropped, and has only moved the sampler's generator on.
        """
        if self._cells is not None:
            self._cells = [cell for cell in self._cells if cell != point]
        elif self.ask(number) == point:
            return
        else:
            self._study.tell(self._trials.pop(number), state=TrialState.FAIL)
        if point is not None:
            self._study.enqueue_trial(point)
            self._trials[number] = self._study.ask(self._space.dimensions)

    def tell(self, number: int, outcome: Outcome) -> None:
        if not (trial := self._trials.get(number)):
            return
        if outcome.pruned_after is not None:
            for count, value in enumerate(outcome.pruned_after, start=1):
                trial.report(value, count)
            self._study.tell(trial, state=TrialState.PRUNED)
        elif outcome.cost is None:
            self._study.tell(trial, state=TrialState.FAIL)
        else:
            self._study.tell(trial, outcome.cost)

    def export(self, name: str, direction: str) -> None:
        """Add the trials that have ended to `hydra.sweeper.storage`, for Optuna's own tools."""
        stored = optuna.create_study(
            storage=self._sweeper.storage,
            study_name=self._sweeper.study_name or name,
            direction="minimize" if direction == "min" else "maximize",
            load_if_exists=True,
        )
        known = {trial.user_attrs.get("trial") for trial in stored.get_trials(deepcopy=False)}
        frozen = self._study.get_trials(deepcopy=False)
        for number, trial in self._trials.items():
            if (
                own := frozen[trial.number]
            ).state.is_finished() and f"{name}:{number}" not in known:
                copy = deepcopy(own)
                copy.user_attrs["trial"] = f"{name}:{number}"
                if direction == "max":
                    copy.values = copy.values and [-cost for cost in copy.values]
                    copy.intermediate_values = {n: -c for n, c in copy.intermediate_values.items()}
                stored.add_trial(copy)


def _shuffled_grid(space: Space, seed: int | None) -> Iterator[Point]:
    axes = {
        k: d.choices for k, d in space.dimensions.items() if isinstance(d, CategoricalDistribution)
    }
    check_job_count(math.prod(map(len, axes.values())))
    cells = list(itertools.product(*axes.values()))
    random.Random(seed).shuffle(cells)
    return (dict(zip(axes, cell, strict=True)) for cell in cells)
