"""`train.micro_batch_size=auto`: the search for the largest micro-batch that fits in memory.

Running out of memory can restart all ranks, so the search's state is kept in a file.
"""

import hashlib
import json
import math
from contextlib import suppress
from typing import Literal, NamedTuple

from launcher.base.files import read_bytes, write_json
from launcher.records.plan import Plan


class Restart(Exception):
    """Raised when this rank is out of memory, to restart all ranks with a smaller micro-batch."""


class MicroBatchSearch(NamedTuple):
    """A bisection for the fewest micro-batches in which a rank's `share` of a batch fits in memory.

    `MicroBatchFinder` advances it with real steps, and `estimate` with traced ones.
    """

    share: int
    fits: int = 0  # the largest size that is assumed to fit
    too_large: int | None = None  # the smallest size that is assumed not to fit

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
    def has_converged(self) -> bool:
        return self.size == self.fits

    def after_fit(self) -> "MicroBatchSearch":
        return self._replace(fits=self.size)

    def after_failure(self) -> "MicroBatchSearch":
        if not self.has_converged:
            return self._replace(too_large=self.size)
        # The chosen size failed, so batches vary in memory and one success proves nothing. Halve.
        half = -(-self.share // -(-self.share // (self.size // 2))) if self.size > 1 else 0
        return self._replace(fits=half, too_large=half + 1)


def load_search(plan: Plan, share: int) -> MicroBatchSearch:
    """Return the most advanced search that earlier attempts with the same settings have saved."""
    found = [MicroBatchSearch(share)]
    for path in plan.run.private.glob("micro-batch-*.json"):
        with suppress(OSError, ValueError, KeyError, TypeError):
            stored = json.loads(read_bytes(path))
            if stored["for"] == _memory_settings_digest(plan) and stored["search"][0] == share:
                found.append(MicroBatchSearch(*stored["search"]))
    return min(found, key=lambda search: (search.too_large or math.inf, -search.fits))


def save_search(plan: Plan, search: MicroBatchSearch, after: Literal["fit", "failure"]) -> None:
    """Use one file for each outcome, since one rank may finish a step in which another fails."""
    path = plan.run.private / f"micro-batch-{after}.json"
    write_json(path, {"for": _memory_settings_digest(plan), "search": search})


def forget_search(plan: Plan) -> None:
    for path in plan.run.private.glob("micro-batch-*.json"):
        path.unlink(missing_ok=True)


def _memory_settings_digest(plan: Plan) -> str:
    """Hash the settings that affect memory and may change on a resume. They may hold a secret."""
    train, cluster = plan.train, plan.settings.cluster
    nodes = [
        plan.config[group] for group in ("recipe", "optimizer", "strategy", "precision", "hardware")
    ]
    machine = [cluster.partition, cluster.constraint, cluster.gpu_type, cluster.mem]
    text = json.dumps([*nodes, *machine, train.activation_checkpointing, train.compile])
    return hashlib.sha256(text.encode()).hexdigest()


def memory_advice(plan: Plan) -> str:
    """Return the advice that is printed when a run fails for lack of memory."""
    is_fsdp = plan.choices["strategy"] == "fsdp"
    may_have_copied = plan.checkpoint.background is not False and plan.run.checkpoints.exists()
    applies = {
        f"a cluster.pack below {plan.pack}, which divides the memory": plan.pack > 1,
        "train.micro_batch_size=auto": not plan.train.finds_micro_batch,
        "train.activation_checkpointing=true": plan.train.activation_checkpointing != 1,
        "checkpoint.background=false": plan.choices["hardware"] == "cpu" and may_have_copied,
        "precision=bf16": plan.choices["precision"] == "32",
        "more ranks" if is_fsdp else "strategy=fsdp on more ranks": True,
    }
    ways = ", or ".join(way for way in applies if applies[way])
    return f"The run is out of memory. Try {ways}.\n`python -m launcher estimate` tells what fits."
