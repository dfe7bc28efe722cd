import gc
import os

import torch

from launcher.data.loader import load
from launcher.data.opening import open_source
from launcher.data.order import Split
from launcher.distributed.world import World
from tests.recipes import Line

ALONE = World(0, 1, torch.device("cpu"))


class Garbage:
    """Garbage that only its own process may free, as a process group is."""

    def __init__(self):
        self.cycle, self.owner = self, os.getpid()

    def __del__(self):
        if os.getpid() != self.owner:
            os._exit(1)


class Collecting(list):
    def __getitem__(self, index):
        gc.collect()
        return super().__getitem__(index)


def test_loader_worker_does_not_garbage_collect_the_parents_objects():
    source = open_source(
        Line(), "train_data", Collecting([3, 4]), Split(2, 2, 0, 1), 0, False, ALONE
    )
    garbage = Garbage()
    gc.collect()  # it is now old, so this process will not come across it soon
    del garbage
    batches = load(source, source.start, epochs=1, first_step=1, workers=1, pin=False)
    assert [batch.micro_batches[0].batch.tolist() for batch in batches] == [[3, 4]]
    assert gc.isenabled()
