"""Find the one fault that explains what all the ranks of an attempt have reported."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from launcher.base.errors import some
from launcher.distributed.status import Fault
from launcher.records.incidents import KINDS

_PRIORITY = ("error", "micro-batch", *KINDS)


class RankReport(NamedTuple):
    """How one rank has ended: its last `RankStatus`, and its fault."""

    rank: int
    node: str
    fault: Fault | None  # None if its supervisor has ended it
    during: str
    step: int
    stepped_at: float
    mean_step_seconds: float
    is_waiting: bool
    is_stopping: bool


@dataclass
class Diagnosis:
    """What has ended an attempt, and where. `nodes` are those that may be to blame."""

    fault: Fault
    reports: Sequence[RankReport] = ()
    culprit: RankReport | None = None
    nodes: list[str] = field(default_factory=list)

    @property
    def summary(self) -> str:
        """The message's first sentence."""
        return self.fault.message.partition("\n")[0].partition(". ")[0].rstrip(".")


def diagnose(reports: Sequence[RankReport], size: int, nodes: Sequence[str]) -> Diagnosis:
    """`size` ranks should have reported. `nodes` has their nodes in order, or is empty."""
    faults = {each.rank: each.fault for each in reports if each.fault}
    if missing := sorted(set(range(size)) - {each.rank for each in reports}):
        lost = list(dict.fromkeys(nodes[rank * len(nodes) // size] for rank in missing if nodes))
        who = f"node {some(lost)}" if lost else f"rank {some(map(str, missing))}"
        faults[missing[0]] = Fault("node", f"{who} does not answer.")
    if not faults:
        return Diagnosis(Fault("collective", "a rank has ended without a cause."), reports)
    rank = min(faults, key=lambda rank: (_PRIORITY.index(faults[rank].kind), rank))
    fault = faults[rank]
    if missing and fault.kind in ("node", "hang"):  # the others have hung because of it
        return Diagnosis(faults[missing[0]], reports, nodes=lost)
    if fault.kind == "collective":  # which fails on every rank alike
        return Diagnosis(fault, reports)
    culprit = next(each for each in reports if each.rank == rank)
    if fault.kind == "hang" and size > 1:  # all ranks stall, and only the hung one does not wait
        hung = [each for each in reports if not each.is_waiting]
        if len(hung) in (0, size):
            return Diagnosis(fault, reports)
        culprit = hung[0]
    return Diagnosis(fault, reports, culprit, [culprit.node])
