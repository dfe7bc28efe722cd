from dataclasses import dataclass, field

from launcher.data.sources import Cursor, LocalBatch
from launcher.data.witness import Witness
from launcher.runs.metrics import Row


@dataclass
class Progress:
    """How far a run has come. With the seed, this is all that stands in for random state."""

    cursor: Cursor  # where the next batch begins
    step: int = 0
    updates: int = 0  # the steps that were not skipped, which the schedule counts
    last_step: int = 0  # the length of the run
    evaluated: bool = False  # at this step
    eval_loss: float | None = None  # at this step
    witness: Witness | None = None  # by which a resume knows that the data is the same
    metrics: Row = field(default_factory=dict)  # the last value of each, on rank 0

    def advance(self, batch: LocalBatch, skipped: bool) -> None:
        self.step += 1
        self.updates += not skipped
        self.cursor, self.witness = batch.cursor, batch.witness or self.witness
        self.evaluated, self.eval_loss = False, None
