"""Follow `train.monitor` from one evaluation to the next: when to lower the rate, or to end."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from launcher.base.errors import Failure, Refusal, suggest
from launcher.base.notices import notice
from launcher.optim.lr_scheduler import LRScheduler
from launcher.records.metrics import Row
from launcher.records.plan import Plan
from launcher.records.settings import Settings, TrainSettings
from launcher.schedules import Plateau, PlateauState
from launcher.training.state import EarlyStoppingState, TrainerState
from launcher.training.sync import StopTraining


def plateau_of(settings: Settings) -> Plateau | None:
    kind = settings.scheduler.locate()
    is_plateau = isinstance(kind, type) and issubclass(kind, Plateau)
    return settings.scheduler.build(Plateau) if is_plateau else None


def settings_using_monitor(plan: Plan) -> list[str]:
    """The settings that act on the monitored metric."""
    needs = {
        "train.monitor": plan.train.monitor != TrainSettings.monitor,
        "train.patience": plan.train.patience,
        "checkpoint.export=best": plan.checkpoint.export == "best",
        plan.choice("scheduler"): plateau_of(plan.settings),
    }
    return list(filter(needs.get, needs))


def refuse_without_evaluation(plan: Plan) -> None:
    """Call this for a recipe that has no held-out data."""
    for key in settings_using_monitor(plan):
        found = f"{key} follows the evaluation, and the recipe has no eval_data()."
        if key != "train.monitor":  # which decides nothing by itself, and may be a recipe's default
            raise Refusal(found)
        notice(found)


@dataclass
class Monitor:
    """Keeps `state.early_stopping` up to date, and acts on it. It is the same on all ranks."""

    settings: TrainSettings
    plateau: Plateau | None
    schedulers: Sequence[LRScheduler]
    state: TrainerState
    is_followed: bool  # whether anything acts on the metric, which must then exist

    def __post_init__(self) -> None:
        early_stopping, watched = (
            self.state.early_stopping,
            f"{self.settings.direction} {self.settings.monitor}",
        )
        if early_stopping.watched != watched:
            if early_stopping.step and (self.plateau or self.settings.patience):
                notice("train.monitor has changed, so the evaluations without gain count from 0.")
            self.state.early_stopping = EarlyStoppingState(
                watched, plateau=PlateauState(ratio=early_stopping.plateau.ratio)
            )
        self._set_rates()

    def update(self, metrics: Row, ends_epoch: bool = False) -> None:
        """Take this step's evaluation into account, unless that has been done before a resume."""
        settings, state, early_stopping = (
            self.settings,
            self.state,
            self.state.early_stopping,
        )
        state.evaluation, state.is_evaluated = metrics, True
        if settings.monitor not in metrics and self.is_followed:
            failure = Failure(
                f"train.monitor={settings.monitor} is not among the evaluation's metrics.\n"
                f"{suggest(settings.monitor, metrics)} Then `resume` with the right train.monitor."
            )
            raise StopTraining(failure, is_failure=True)
        # The one at the end does not count, so that a run which is extended goes as a longer one.
        is_regular = ends_epoch or settings.evaluates_at(state.step)
        if not is_regular or early_stopping.step >= state.step:
            return
        cost = settings.cost(metrics)
        is_gain = cost < (math.inf if early_stopping.best is None else early_stopping.best)
        state.early_stopping = EarlyStoppingState(
            watched=early_stopping.watched,
            step=state.step,
            best=cost if is_gain else early_stopping.best,
            stalled=0 if is_gain else early_stopping.stalled + 1,
            plateau=self.plateau.after(early_stopping.plateau, cost)
            if self.plateau
            else PlateauState(),
        )
        self._set_rates()

    def _set_rates(self) -> None:
        for scheduler in self.schedulers if self.plateau else ():
            scheduler.lower_to(self.state.early_stopping.plateau.ratio)

    @property
    def stop_reason(self) -> str | None:
        patience, stalled = self.settings.patience, self.state.early_stopping.stalled
        if patience is None or stalled < patience:
            return None
        count = f"{stalled} evaluation{'s' * (stalled > 1)}"
        return f"ended early: no gain in {self.settings.monitor} for {count} (train.patience)"
