"""The trainer's position in a run, which checkpoints hold."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from launcher.data.data_fingerprint import DataFingerprint
from launcher.data.sources import Cursor, LocalBatch
from launcher.records.metrics import Row
from launcher.schedules import PlateauState


class EarlyStoppingState(NamedTuple):
    """How the monitored metric has gone, over the evaluations of `train.eval_every`."""

    watched: str = ""  # the mode and the metric, such as "min eval_loss"
    step: int = 0  # of the latest of those evaluations
    best: float | None = None  # negated if the mode is max, so that lower is better
    stalled: int = 0  # how many evaluations have come since the best
    plateau: PlateauState = PlateauState()  # the state of `scheduler=plateau`

    def as_json(self) -> dict[str, Any]:
        return self._asdict() | {"plateau": self.plateau._asdict()}

    @classmethod
    def from_json(cls, values: dict[str, Any] | None) -> "EarlyStoppingState":
        return (
            cls(**values)._replace(plateau=PlateauState(**values["plateau"])) if values else cls()
        )


@dataclass
class TrainerState:
    """How far a run has come. Every seed follows from this, so no random state is stored."""

    cursor: Cursor  # where the next batch begins
    step: int = 0  # the steps that are completed
    updates: int = 0  # those that were not skipped, which the schedule counts
    last_step: int = 0  # the length of the run
    items: float | None = 0.0  # the sum of the batches' weights; None if a checkpoint lacked it
    evaluation: Row = field(default_factory=dict)  # the metrics, if this step has been evaluated
    is_evaluated: bool = False  # whether this process has taken that evaluation into account
    early_stopping: EarlyStoppingState = field(default_factory=EarlyStoppingState)
    stop_reason: str | None = None  # from `context.stop`
    save_requested: bool = False  # by `context.save`
    is_milestone: bool = False  # whether `checkpoint.keep_every` keeps this step
    data_fingerprint: DataFingerprint | None = None  # by which a resume recognises the data
    data: dict[str, Any] = field(default_factory=dict)  # the same for files and held-out data
    metrics: Row = field(default_factory=dict)  # the last value of each
    unlogged: list[Row] = field(default_factory=list)  # rows that may not have reached the log

    @property
    def epoch(self) -> int:
        return int(self.cursor["epoch"])

    def advance(self, batch: LocalBatch, items: float, skipped: bool) -> None:
        self.step += 1
        self.updates += not skipped
        self.items = None if self.items is None else self.items + items
        self.cursor = batch.cursor
        self.data_fingerprint = batch.data_fingerprint or self.data_fingerprint
        self.evaluation, self.is_evaluated, self.is_milestone = {}, False, False

    def for_new_data(self, start: Cursor) -> "TrainerState":
        """The same step at the start of other data, with which no earlier result compares."""
        plateau = PlateauState(ratio=self.early_stopping.plateau.ratio)
        early_stopping = EarlyStoppingState(self.early_stopping.watched, plateau=plateau)
        counts = self.step, self.updates, self.last_step, self.items
        return TrainerState(start, *counts, early_stopping=early_stopping)
