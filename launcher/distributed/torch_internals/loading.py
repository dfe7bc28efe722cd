"""What a `DataLoader`'s worker knows of itself."""

import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def as_only_worker(dataset: Any, seed: int) -> Iterator[None]:
    """Meanwhile, `get_worker_info` says that this is the one worker which reads `dataset`."""
    worker = importlib.import_module("torch.utils.data._utils.worker")
    before = worker._worker_info
    vars(worker)["_worker_info"] = worker.WorkerInfo(
        id=0, num_workers=1, seed=seed, dataset=dataset
    )
    try:
        yield
    finally:
        vars(worker)["_worker_info"] = before
