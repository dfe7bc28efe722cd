"""The launcher's own work on one of very many ranks, whose collectives take no time: RANKS.

Prints seconds for each figure, and the manifest's bytes, as JSON.
"""

import json
import pickle
import statistics
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import Dataset, TensorDataset

from benchmarks.workloads import TinyMLP
from launcher.base.libraries import importing
from launcher.checkpoints import manifest
from launcher.checkpoints.reader import Reader
from launcher.checkpoints.store import Store
from launcher.config.compose import Composer
from launcher.config.planning import unchecked_plan
from launcher.config.resolving import resolve
from launcher.distributed import world
from launcher.distributed.place import Place
from launcher.distributed.shard import Shard
from launcher.distributed.state import Collection, TrainState
from launcher.distributed.torch_internals.tracing import init_fake_process_group
from launcher.distributed.world import World
from launcher.estimation.fakes import FakeWorld
from launcher.hardware import CPU
from launcher.precision import Precision
from launcher.records.record import Record
from launcher.records.settings import Settings
from launcher.strategies import Strategy
from launcher.worker.session import Session
from launcher.worker.watchdog import Watchdog

_STEPS, _PER_RANK = 1000, 32
_TENSORS, _ELEMENTS = 3 * 291, 16  # as many as a 7 B Llama has with Adam, and next to no data
_ticks: list[float] = []


class Timed(TinyMLP):
    def train_data(self) -> Dataset[tuple[Tensor, ...]]:
        size = _STEPS * _PER_RANK * 1024
        return TensorDataset(torch.randn(32).expand(size, 32), torch.tensor(1).expand(size))

    def loss(self, model: nn.Module, batch: list[Tensor]) -> Tensor:
        _ticks.append(time.perf_counter())
        return super().loss(model, batch)


class Weighted(Timed):
    def weight(self, batch: list[Tensor]) -> float:
        return len(batch[0])


class _NoOpWorld(FakeWorld):
    """A step's collectives go through torch, to a process group that drops them."""

    sum, gather_table = World.sum, World.gather_table

    def collect(self, value: Any) -> list[Any]:
        return [value]

    def collect_distinct(self, value: Any) -> list[tuple[Any, list[int]]]:
        return [(value, [0])]


class _NoEngine(Strategy):
    def replica(self) -> tuple[int, int]:
        return 0, 1


def step(recipe: type, ranks: int, folder: Path) -> float:
    """The seconds of one step, with its share of the logging of every tenth step."""
    overrides = ["recipe=digits", f"train.steps={_STEPS}", f"train.batch_size={_PER_RANK * ranks}"]
    job = resolve(Composer().compose(overrides), folder)
    job.config["recipe"] = {"_target_": f"__main__.{recipe.__name__}"}
    plan = unchecked_plan(job, folder)
    plan.run.create(Record())
    fake_world, strategy = _NoOpWorld(0, ranks, torch.device("cpu")), _NoEngine(CPU(), Precision())
    _ticks.clear()
    Session(plan, strategy, fake_world, Watchdog(plan.run, Place(""), None), lambda: False).fit()
    return statistics.median((after - before) / 50 for before, after in pairwise(_ticks[::50]))


def _shards(rank: int) -> list[Shard]:
    start, values = rank * _ELEMENTS, torch.zeros(_ELEMENTS)
    return [Shard(f"w{n}", start, _ELEMENTS, values) for n in range(_TENSORS)]


class _ThreadWorld(World):
    """A rank that is a thread. Its messages are pickled, as those of real ranks are."""

    turn = threading.Lock()  # a thousand threads would spend their time on contending for the GIL

    def __init__(self, rank: int, mailboxes: list[list[SimpleQueue[bytes]]]) -> None:
        super().__init__(rank, len(mailboxes), torch.device("cpu"))
        self._mailboxes = mailboxes  # each rank's to the first, and from it

    def collect(self, value: Any) -> list[Any]:
        self._mailboxes[self.rank][0].put(pickle.dumps(value))
        return [value] if self.rank else [self._receive(box) for box, _ in self._mailboxes]

    def broadcast(self, value: Any, source: int = 0) -> Any:
        if self.rank == 0:
            message = pickle.dumps(value)
            for _, box in self._mailboxes:
                box.put(message)
        return self._receive(self._mailboxes[self.rank][1])

    def _receive(self, box: SimpleQueue[bytes]) -> Any:
        self.turn.release()
        message = box.get()
        self.turn.acquire()
        return pickle.loads(message)


def checkpoint(ranks: int, folder: Path) -> dict[str, float]:
    """Time a save and a restore. Each rank saves in a thread, whose own CPU time counts."""
    mailboxes = [[SimpleQueue[bytes](), SimpleQueue[bytes]()] for _ in range(ranks)]
    shapes = {shard.name: [ranks * _ELEMENTS] for shard in _shards(0)}

    def save(rank: int) -> float:
        store = Store(folder, _ThreadWorld(rank, mailboxes), Settings(), lambda: None)
        with _ThreadWorld.turn:
            state = TrainState({"weights": Collection(_shards(rank), shapes)}, {"evaluation": {}})
            began = time.thread_time()
            store.save(1, state)
            return time.thread_time() - began

    # A collection would go through all ranks' objects, and count against whichever began it.
    with importing(), ThreadPoolExecutor(ranks) as pool:
        saves = list(pool.map(save, range(ranks)))

    def restore() -> None:
        reader = Reader(saved, manifest.read(saved))
        for shard in shards:
            reader.fill(shard, f"weights/{shard.name}")

    saved, shards = folder / manifest.folder_name(1), _shards(ranks - 1)
    return {
        "save, on the first rank": saves[0],
        "save, on any other": statistics.median(saves[1:]),
        "restore": _seconds(restore),
        "manifest": (saved / manifest.NAME).stat().st_size,
    }


def _seconds(work: Callable[[], None]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def main(ranks: int) -> None:
    init_fake_process_group(0, ranks)
    # The group would fill a gathered table in with one call for each rank.
    vars(world)["all_gather_into"] = lambda table, own, _: table.view(ranks, -1).copy_(own)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        figures = {
            "a step": step(Timed, ranks, folder / "plain"),
            "a step with weight()": step(Weighted, ranks, folder / "weighing"),
            **checkpoint(ranks, folder / "checkpoints"),
        }
    print(json.dumps(figures))


if __name__ == "__main__":
    main(int(sys.argv[1]))
