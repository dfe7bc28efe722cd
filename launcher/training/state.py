from dataclasses import dataclass, field
from typing import Any, NamedTuple

from launcher.data.data_fingerprint import DataFingerprint
from launcher.data.sources import Cursor, LocalBatch
from launcher.runs.metrics import Row
from launcher.schedules import Stall


class EarlyStoppingState(NamedTuple):
    """How the monitored metric has gone, over the evaluations of `train.eval_every`."""

    watched: str = ""  # the mode and the metric
    step: int = 0  # of the last of them
    best: float | None = None  # as a cost, so lower is better
    stalled: int = 0  # how many have come since the best
    plateau: Stall = Stall()

    def as_json(self) -> dict[str, Any]:
        return self._asdict() | {"plateau": self.plateau._asdict()}

    @classmethod
    def from_json(cls, values: dict[str, Any] | None) -> "EarlyStoppingState":
        return cls(**values)._replace(plateau=Stall(**values["plateau"])) if values else cls()


@dataclass
class TrainerState:
    """How far a run has come. With the seed, this is all that stands in for random state."""

    cursor: Cursor  # where the next batch begins
    step: int = 0
    updates: int = 0  # the steps that were not skipped, which the schedule counts
    last_step: int = 0  # the length of the run
    evaluation: Row = field(default_factory=dict)  # the metrics of this step's, if it has had one
    early_stopping: EarlyStoppingState = field(default_factory=EarlyStoppingState)
    data_fingerprint: DataFingerprint | None = (
        None  # by which a resume knows that the data is the same
    )
    data: dict[str, Any] = field(default_factory=dict)  # the same of files and of held-out data
    metrics: Row = field(default_factory=dict)  # the last value of each, on rank 0
    unlogged: list[Row] = field(default_factory=list)  # what a full disk has kept from the log
    guest: dict[str, Any] = field(default_factory=dict)  # a `Guest`'s memory

    def advance(self, batch: LocalBatch, skipped: bool) -> None:
        self.step += 1
        self.updates += not skipped
        self.cursor, self.data_fingerprint = (
            batch.cursor,
            batch.data_fingerprint or self.data_fingerprint,
        )
        self.evaluation = {}
