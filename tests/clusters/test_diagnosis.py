"""Of all that the ranks report, the fault that has caused the others is named."""

import pytest
import torch

from launcher.base.errors import Failure
from launcher.clusters.diagnosis import RankReport, diagnose
from launcher.distributed.faults import fault_kind
from launcher.distributed.status import Fault, RankStatus


def reports(*kinds, waiting=()):
    return [
        RankReport(
            r, f"n{r // 2}", kind and Fault(kind, "."), "training", 3, 0, 0, r in waiting, False
        )
        for r, kind in enumerate(kinds)
    ]


@pytest.mark.parametrize(
    ("found", "kind", "rank", "nodes"),
    [
        (reports("collective", None, "killed", "hang"), "killed", 2, ["n1"]),
        (reports("collective", "device", None, None), "device", 1, ["n0"]),
        (reports("hang", "hang", "hang", None, waiting=[0, 1, 2]), "hang", 3, ["n1"]),
        (reports("hang", "hang", None, None, waiting=range(4)), "hang", None, []),
        (reports("collective", "collective", None, None), "collective", None, []),
        (reports("hang", "collective"), "node", None, ["n1"]),
    ],
)
def test_culprit_is_found(found, kind, rank, nodes):
    diagnosis = diagnose(found, 4, ["n0", "n1"])
    assert (diagnosis.fault.kind, diagnosis.nodes) == (kind, nodes)
    assert (diagnosis.culprit.rank if diagnosis.culprit else None) == rank


@pytest.mark.parametrize(
    ("error", "kind"),
    [
        (RuntimeError("[gloo/transport/tcp/pair.cc:537] Connection reset by peer"), "collective"),
        (torch.distributed.DistNetworkError("Broken pipe"), "collective"),
        (RuntimeError("CUDA error: unspecified launch failure"), "device"),
        (RuntimeError("DataLoader worker (pid 7) is killed by signal: Killed."), "killed"),
        (RuntimeError("NCCL error: CUDA error: device-side assert triggered"), None),
        (ConnectionResetError("Connection reset by peer"), None),
        (ValueError("NCCL error"), None),
    ],
)
def test_errors_are_told_apart_also_behind_another(error, kind):
    wrapper = Failure("wrapped")
    wrapper.__cause__ = error
    assert fault_kind(error) == fault_kind(wrapper) == kind


def test_long_fault_is_shortened_and_the_first_one_stays():
    status = RankStatus()
    status.report(Fault("device", "é" * 50_000, "start" + "x" * 50_000 + "end"))
    status.report(Fault("collective", "later"))
    assert status.fault.kind == "device" and status.fault.traceback.endswith("xend")
