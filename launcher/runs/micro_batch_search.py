"""`train.micro_batch_size=auto`: the search, and the files by which it outlives the ranks."""

import hashlib
import json
import math
from contextlib import suppress
from typing import Literal, NamedTuple

from launcher.base.files import read_bytes, write_json
from launcher.runs.folder import RunFolder
from launcher.runs.plan import Plan


class Restart(Exception):
    """This rank has run out of memory, and all are to start again with a smaller micro-batch."""


class MicroBatchSearch(NamedTuple):
    """A bisection for the fewest passes in which a rank's `share` of a batch fits in memory."""

    share: int
    fits: int = 0  # the largest size that is taken to
    too_large: int | None = None  # the smallest that is taken not to

    @property
    def size(self) -> int:
        """The size to run with now, or 0 if not even one sample fits."""
        if self.too_large is None:
            return self.share
        # Of the sizes that take equally many passes, the smallest leaves the most room.
        sizes = {-(-self.share // passes) for passes in range(1, self.share + 1)}
        untried = [size for size in sorted(sizes) if self.fits < size < self.too_large]
        middle = (self.fits + self.too_large) / 2
        return min(untried, key=lambda size: abs(size - middle), default=self.fits)

    @property
    def is_settled(self) -> bool:
        return self.size == self.fits

    def after_fit(self) -> "MicroBatchSearch":
        return self._replace(fits=self.size)

    def after_failure(self) -> "MicroBatchSearch":
        if not self.is_settled:
            return self._replace(too_large=self.size)
        # Some batches need more than others. Steps that fit now prove nothing, so it halves.
        half = -(-self.share // -(-self.share // (self.size // 2))) if self.size > 1 else 0
        return self._replace(fits=half, too_large=half + 1)


def load_search(plan: Plan, share: int) -> MicroBatchSearch:
    """The furthest that earlier attempts have taken the search, if they ran in the same way."""
    found = [MicroBatchSearch(share)]
    for path in plan.run.private.glob("micro-batch-*.json"):
        with suppress(OSError, ValueError, KeyError, TypeError):
            stored = json.loads(read_bytes(path))
            if stored["for"] == _memory_settings_digest(plan) and stored["search"][0] == share:
                found.append(MicroBatchSearch(*stored["search"]))
    return min(found, key=lambda search: (search.too_large or math.inf, -search.fits))


def save_search(plan: Plan, search: MicroBatchSearch, after: Literal["fit", "failure"]) -> None:
    """Each has a file of its own, since one rank may finish a step in which another fails."""
    path = plan.run.private / f"micro-batch-{after}.json"
    write_json(path, {"for": _memory_settings_digest(plan), "search": search})


def forget_search(plan: Plan) -> None:
    for path in plan.run.private.glob("micro-batch-*.json"):
        path.unlink(missing_ok=True)


def _memory_settings_digest(plan: Plan) -> str:
    """A digest of what a resume may change, and decides how much fits. It may have a secret."""
    train, cluster = plan.train, plan.settings.cluster
    nodes = [
        plan.config[group] for group in ("recipe", "optimizer", "strategy", "precision", "hardware")
    ]
    machine = [cluster.partition, cluster.constraint, cluster.gpu_type, cluster.mem]
    text = json.dumps([*nodes, *machine, train.activation_checkpointing, train.compile])
    return hashlib.sha256(text.encode()).hexdigest()


def ask(run: RunFolder, attempt: str, what: Literal["restart", "stop"]) -> None:
    """Leave word for what starts the ranks. A wish to stop must outlive the rank that has it."""
    with suppress(OSError):
        (run.private / f"{what}-{attempt}").touch()


def is_asked(run: RunFolder, attempt: str, what: Literal["restart", "stop"]) -> bool:
    """Whether a rank of this attempt, on any node, has asked for that."""
    # Listing the folder makes NFS look again, where it would remember a failed open.
    return run.private.is_dir() and run.private / f"{what}-{attempt}" in run.private.iterdir()


def memory_advice(plan: Plan) -> str:
    """What to do about a run that has failed for lack of memory."""
    is_fsdp = plan.choices["strategy"] == "fsdp"
    may_have_copied = plan.checkpoint.background is not False and plan.run.checkpoints.exists()
    applies = {
        "train.micro_batch_size=auto": not plan.train.finds_micro_batch,
        "train.activation_checkpointing=true": not plan.train.activation_checkpointing,
        "checkpoint.background=false": plan.choices["hardware"] == "cpu" and may_have_copied,
        "precision=bf16": plan.choices["precision"] == "32",
        "more ranks" if is_fsdp else "strategy=fsdp on more ranks": True,
    }
    ways = ", or ".join(way for way in applies if applies[way])
    return f"The run is out of memory. Try {ways}.\n`python -m launcher estimate` tells what fits."
