"""End a search's trial at an evaluation, if it does poorly beside the other trials."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from launcher.base.errors import Refusal
from launcher.distributed.world import World
from launcher.records.folder import RunFolder
from launcher.records.metrics import Row, read_rows
from launcher.records.outputs import read_sweep
from launcher.records.plan import Plan
from launcher.records.pruning import (
    FOLLOWS_LEADER,
    Costs,
    first_verdict,
    publish_costs,
    published_costs,
    why_pruned,
)
from launcher.training.state import TrainerState
from launcher.training.sync import StopTraining


class Pruner:
    """Rank 0 decides, and all ranks stop together, with a checkpoint that `resume` can continue.

    Of a trial with several seeds, only the first is compared, and the others follow it.
    """

    def __init__(self, plan: Plan, world: World, state: TrainerState) -> None:
        assert plan.pruning
        self.reason: str | None = None  # set once the run is pruned
        self._run, self._settings, self._pruning = plan.run, plan.train, plan.pruning
        self._world, self._state = world, state
        rows = read_rows(plan.run.metrics) if world.rank == 0 else ()
        monitor = self._settings.monitor
        self._costs = {row["step"]: self._settings.cost(row) for row in rows if monitor in row}

    def stop_if_poor(self, metrics: Row) -> None:
        """All ranks call it after each evaluation but the last."""
        self.reason = self._world.broadcast(self._judge(metrics) if self._world.rank == 0 else None)
        if self.reason:
            raise StopTraining(None, is_failure=False)

    def _judge(self, metrics: Row) -> str | None:
        settings, leader = self._settings, self._pruning.leader
        # A file that is missing or cannot be written costs only the chance to end early.
        with suppress(OSError, Refusal):
            if leader:
                is_pruned = RunFolder(self._beside(leader)).load().state == "pruned"
                return FOLLOWS_LEADER if is_pruned else None
            if settings.monitor in metrics:
                self._costs[self._state.step] = settings.cost(metrics)
                publish_costs(self._run, settings, own := list(self._costs.values()))
                first = first_verdict(self._pruning, min(self._costs), self._state.last_step)
                if reason := why_pruned(self._pruning, first, own, self._others()):
                    return f"at evaluation {len(own)}, its {settings.monitor} {reason}"
        return None

    def _others(self) -> Iterator[Costs]:
        search = self._beside(self._pruning.search)
        for job in read_sweep(search).jobs:
            if search / job != self._beside("."):
                yield published_costs(RunFolder(search / job), self._settings)

    def _beside(self, relative: str) -> Path:
        return Path(os.path.normpath(self._run.path / relative))
