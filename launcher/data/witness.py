"""A few samples that a checkpoint remembers, so that a resume notices if the data has changed.

They are noted as training reads them. Reading them on purpose would move a data set's own
generator on, and so change the run.
"""

from collections.abc import Callable, Iterable
from typing import Any, TypedDict

from launcher.base.errors import Refusal
from launcher.base.notices import notice
from launcher.data.fingerprints import Digest

MOST_SAMPLES = 32
_REREADINGS = 3


class Witness(TypedDict):
    """Some samples, and when they were read. It is stored as JSON."""

    epoch: int
    step: int
    length: int | None  # of the data set, if it has one
    places: list[int]  # of the samples in the data set
    digests: list[Digest]


def digests_of(samples: Iterable[Any]) -> list[Digest]:
    return list(map(Digest.of, samples))


def confirm(witness: Witness, samples: list[Any], reread: Callable[[], list[Any]]) -> bool:
    """Refuse `samples` unless they are the witnessed ones. False if the data cannot be compared."""
    found = digests_of(samples)
    if _agree([Digest(*digest) for digest in witness["digests"]], found):
        return True
    if all(_agree(found, digests_of(reread())) for _ in range(_REREADINGS)):
        raise changed_data(f"the samples of step {witness['step']} are not the same")
    notice(
        "the samples of train_data() draw on randomness of their own, so the run cannot tell "
        "whether the data has changed, and does not go on exactly where it stopped reading: "
        "samples may be lost or repeated. Use the global generators of torch, random or numpy."
    )
    return False


def changed_data(found: str) -> Refusal:
    return Refusal(
        f"the training data has changed since the checkpoint: {found}.\nPut the data, its "
        "vocabulary and the recipe's settings back. If the change is meant, add "
        "checkpoint.check_data=false, or start a new run with checkpoint.init_from."
    )


def _agree(first: list[Digest], second: list[Digest]) -> bool:
    return len(first) == len(second) and all(map(Digest.matches, first, second))
