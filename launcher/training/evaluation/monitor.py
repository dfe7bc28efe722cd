"""Follow `train.monitor` from one evaluation to the next: when to lower the rate, or to end."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from launcher.base.errors import Failure, Refusal, suggest
from launcher.base.notices import notice
from launcher.optim.lr_scheduler import Rates
from launcher.runs.metrics import Row
from launcher.runs.plan import Plan
from launcher.runs.settings import Settings, TrainSettings
from launcher.schedules import Plateau, Stall
from launcher.training.state import Progress, Trend
from launcher.training.sync import Halt


def plateau_of(settings: Settings) -> Plateau | None:
    kind = settings.scheduler.locate()
    is_plateau = isinstance(kind, type) and issubclass(kind, Plateau)
    return settings.scheduler.build(Plateau) if is_plateau else None


def followers(plan: Plan) -> list[str]:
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
    for key in followers(plan):
        raise Refusal(f"{key} follows the evaluation, and the recipe has no eval_data().")


@dataclass
class Monitor:
    """Keeps `progress.trend` up to date, and acts on it. It is the same on all ranks."""

    settings: TrainSettings
    plateau: Plateau | None
    rates: Sequence[Rates]
    progress: Progress
    is_followed: bool  # whether anything acts on the metric, which must then exist

    def __post_init__(self) -> None:
        trend, watched = (
            self.progress.trend,
            f"{self.settings.direction} {self.settings.monitor}",
        )
        if trend.watched != watched:
            if trend.step and (self.plateau or self.settings.patience):
                notice("train.monitor has changed, so the evaluations without gain count from 0.")
            self.progress.trend = Trend(watched, plateau=Stall(ratio=trend.plateau.ratio))
        self._set_rates()

    def note(self, metrics: Row, ends_epoch: bool = False) -> None:
        """Take this step's evaluation into account, unless that has been done before a resume."""
        settings, progress, trend = self.settings, self.progress, self.progress.trend
        progress.evaluation = metrics
        if settings.monitor not in metrics and self.is_followed:
            failure = Failure(
                f"train.monitor={settings.monitor} is not among the evaluation's metrics.\n"
                f"{suggest(settings.monitor, metrics)} Then `resume` with the right train.monitor."
            )
            raise Halt(failure, is_failure=True)
        # The one at the end does not count, so that a run which is extended goes as a longer one.
        is_regular = ends_epoch or settings.evaluates_at(progress.step)
        if not is_regular or trend.step >= progress.step:
            return
        cost = settings.cost(metrics)
        is_gain = cost < (math.inf if trend.best is None else trend.best)
        progress.trend = Trend(
            watched=trend.watched,
            step=progress.step,
            best=cost if is_gain else trend.best,
            stalled=0 if is_gain else trend.stalled + 1,
            plateau=self.plateau.after(trend.plateau, cost) if self.plateau else Stall(),
        )
        self._set_rates()

    def _set_rates(self) -> None:
        for rates in self.rates if self.plateau else ():
            rates.lower_to(self.progress.trend.plateau.ratio)

    @property
    def reason_to_end(self) -> str | None:
        patience, stalled = self.settings.patience, self.progress.trend.stalled
        if patience is None or stalled < patience:
            return None
        count = f"{stalled} evaluation{'s' * (stalled > 1)}"
        return f"ended early: no gain in {self.settings.monitor} for {count} (train.patience)"
