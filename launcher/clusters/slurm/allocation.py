"""Change the nodes of a running job, through its batch script."""

import os

from launcher.clusters.slurm import queue
from launcher.clusters.slurm.request import MAX_REQUEUES
from launcher.clusters.slurm.script import NODES, Notes
from launcher.clusters.supervisor import Allocation
from launcher.records.incidents import Action, Incident, fruitless
from launcher.records.plan import Plan


def why_not_requeue(plan: Plan, history: list[Incident]) -> str | None:
    """Why the last incident ends the run, or None if the job may be requeued."""
    asked = plan.settings.cluster.max_requeues
    cap = MAX_REQUEUES if asked is None else asked
    if fruitless(history, "requeue") < cap:
        return None
    return f"it has used its cluster.max_requeues={cap}; `resume` submits it again."


class SlurmAllocation(Allocation):
    """The nodes of a job whose tasks now run on `count` of them."""

    def __init__(self, plan: Plan, notes: Notes, count: int) -> None:
        self._plan, self._notes, self._count = plan, notes, count
        self._usable = os.environ.get(NODES, "").split()

    def can_spare(self, count: int) -> bool:
        """Whether the job can lose so many nodes, and go on with the rest."""
        return (len(self._usable) or self._count) - count >= self._notes.fewest

    def lost(self, nodes: list[str]) -> list[str]:
        """Those of an earlier attempt's nodes that have since dropped out of this allocation."""
        known = {*self._usable, *self._notes.excluded}
        return [node for node in nodes if self._usable and node not in known]

    def leave_out(self, nodes: list[str], history: list[Incident]) -> Action | None:
        notes = self._notes
        if self.can_spare(len(nodes)) and nodes:
            notes.restrict(notes.fewest, nodes)
            notes.ask("again")
            return "restart"
        has_others = self._partition_has(notes.fewest + len({*notes.excluded, *nodes}))
        # Without others, a node that does not answer is waited for, and any other is tried again.
        if why_not_requeue(self._plan, history) or not (
            has_others or history[-1]["kind"] == "node"
        ):
            return None
        notes.restrict(notes.fewest, nodes if has_others else [])
        notes.ask("requeue")
        return "requeue"

    def grow(self, history: list[Incident]) -> Action | None:
        larger = [count for count in self._plan.node_counts if count > self._count]
        if not larger or why_not_requeue(self._plan, history):
            return None
        notes = self._notes
        if not self._partition_has(larger[-1] + len(notes.excluded)):
            notes.excluded = []  # a node that may fail is better than a job that cannot start
        notes.restrict(larger[-1], [])
        notes.ask("requeue")
        return "requeue"

    def _partition_has(self, count: int) -> bool:
        """Whether a request for so many nodes may be met. The script asks sbatch to be sure."""
        settings = self._plan.settings.cluster
        nodes = queue.nodes_of(os.environ.get("SLURM_JOB_PARTITION", ""), settings.exclude)
        return not settings.nodelist and (nodes is None or len(nodes) >= count)
