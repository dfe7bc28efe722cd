from dataclasses import dataclass, field

from launcher.base.errors import Refusal
from launcher.data.order import Position
from launcher.runs.metrics import Row
from launcher.runs.plan import Plan


@dataclass
class Progress:
    """How far a run has come. With the seed, this is all that stands in for random state."""

    step: int = 0
    updates: int = 0  # the steps that were not skipped, which the schedule counts
    position: Position = field(default_factory=Position)
    evaluated: bool = False  # at this step
    eval_loss: float | None = None  # at this step
    metrics: Row = field(default_factory=dict)  # the last of each, on rank 0
    planned_steps: int | None = None  # the length that the schedule had when this was saved

    def advance(self, position: Position, skipped: bool) -> None:
        self.step += 1
        self.updates += not skipped
        self.position = position
        self.evaluated, self.eval_loss = False, None

    def check_length(self, last_step: int, plan: Plan) -> None:
        if last_step < self.step:
            key = "train.steps" if plan.train.epochs is None else "train.epochs"
            raise Refusal(
                f"the checkpoint is at step {self.step}, past the run's end at step {last_step}.\n"
                f"Raise {key}, or start again from its weights with checkpoint.init_from."
            )
        if self.planned_steps not in (None, last_step):
            plan.notice(
                f"the schedule now spans {last_step} steps, where it spanned {self.planned_steps}."
            )
