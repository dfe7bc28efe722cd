"""`cluster.pack` on this machine."""

import os
import re
import sys

import pytest
import torch

from launcher import context
from launcher.base.errors import Unsupported
from tests.commands.test_sweep import LINE, states
from tests.recipes import Line
from tests.support.command import wait_until
from tests.support.ranks import plan_for

pytestmark = pytest.mark.slow


class Sharing(Line):
    """It waits until all four jobs run, and takes `share` of its device's memory."""

    def __init__(self, share):
        super().__init__()
        self.share = share

    def prepare(self):
        print("device", os.environ["LOCAL_RANK"])
        (context.folder / "here").touch()
        wait_until(lambda: len(list(context.folder.parent.glob("*/here"))) == 4)

    def loss(self, model, batch):
        total = torch.cuda.get_device_properties(batch[0].device).total_memory
        torch.empty(int(self.share * total), dtype=torch.uint8, device=batch[0].device)
        return super().loss(model, batch)


def shrink_simulated_gpus():
    if runtime := sys.modules.get("simcuda.runtime"):
        runtime.MEMORY = 1 << 26


@pytest.mark.gpu_only
def test_jobs_share_gpus_and_only_the_one_that_exceeds_its_share_runs_out_of_memory(cli):
    sharing = [f"recipe._target_={__name__}.Sharing", "+recipe.share=0.1,0.6,0.2,0.11"]
    packed = ["cluster.parallel=2", "cluster.pack=2"]
    result = cli("-m", *LINE, *sharing, *packed, prepare=shrink_simulated_gpus).expect(1)
    assert states(cli) == ["completed", "failed", "completed", "completed"]
    assert "cluster.pack below 2" in result.err
    logs = [cli.run(f"sweep/{job}").log() for job in range(4)]
    assert [re.search(r"device (\d)", log)[1] for log in logs] == list("0101")
    cli("resume", "sweep", prepare=shrink_simulated_gpus).expect(
        0
    )  # alone, it has the whole device


@pytest.mark.parametrize(
    "others",
    [["hardware=gaudi_double"], ["hardware=cpu", "hardware.nodes=2", "hardware.min_nodes=1"]],
)
def test_pack_is_refused_where_it_cannot_work(others):
    with pytest.raises(Unsupported, match=r"cluster\.pack"):
        plan_for("recipe=line", "cluster=slurm", "dry_run=true", "cluster.pack=2", *others)
