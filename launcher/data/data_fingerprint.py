"""Fingerprint the data in each checkpoint, so that a resume notices if the data has changed.

An indexed data set is sampled evenly over its length, and a stream at its beginning.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any, TypedDict

from launcher.base.errors import Refusal
from launcher.base.notices import notice
from launcher.data.checksums import Digest, bytes_of

MAX_STREAM_SAMPLES = 32
_MAX_INDEXED_SAMPLES, _MAX_BYTES = 256, 32 << 20
_REREADS = 3


class DataFingerprint(TypedDict):
    """The digests of a few samples, with the epoch and step at which they were read.

    A `Source` makes it, a checkpoint stores it as JSON, and `Source.expect` checks it on a resume.
    """

    epoch: int | None  # None before the first call of `set_epoch`
    step: int
    length: int | None  # of the data set, if it has one
    places: list[Any]  # the samples' indices or keys in the data set
    digests: list[Digest]


def digests_of(samples: Iterable[Any]) -> list[Digest]:
    return list(map(Digest.of, samples))


def read_evenly_spaced(
    keys: Sequence[Any], read: Callable[[Any, int], list[Any]]
) -> dict[Any, Any]:
    """Read evenly spaced samples, up to a limit in count and in bytes, and return them by key.

    `read` is given a key, and the number of samples that have been read so far.
    """
    count, bits = min(len(keys), _MAX_INDEXED_SAMPLES), _MAX_INDEXED_SAMPLES.bit_length()
    # In bit-reversed order every prefix is evenly spread, in case the byte limit ends the loop.
    numbers = sorted(range(count), key=lambda number: f"{number:0{bits}b}"[::-1])
    samples: dict[Any, Any] = {}
    size = 0
    for key in (keys[n * (len(keys) - 1) // max(1, count - 1)] for n in numbers):
        with suppress(Exception, SystemExit):  # a bad sample is reported if training loads it
            if key not in samples:
                (samples[key],) = read(key, len(samples))
                size += bytes_of(samples[key])
        if size > _MAX_BYTES:
            break
    return samples


def check_fingerprint(
    fingerprint: DataFingerprint,
    samples: list[Any],
    reread: Callable[[], list[Any]],
    is_training: bool = True,
) -> bool:
    """Raise `Refusal` unless `samples` match the fingerprint.

    Return False if the data cannot be compared, because `reread` gives other samples each time.
    """
    found = digests_of(samples)
    if _agree([Digest(*digest) for digest in fingerprint["digests"]], found):
        return True
    if all(_agree(found, digests_of(reread())) for _ in range(_REREADS)):
        raise changed_data("samples that it remembers are not the same", is_training)
    if not is_training:
        return False
    notice(
        "the samples of train_data() draw on randomness of their own, so the run cannot tell "
        "whether the data has changed, and does not go on exactly where it stopped reading: "
        "samples may be lost or repeated. Use the global generators of torch, random or numpy."
    )
    return False


def changed_data(found: str, is_training: bool = True) -> Refusal:
    kind = "training" if is_training else "held-out"
    return Refusal(
        f"the {kind} data has changed since the checkpoint: {found}.\nPut the data, its "
        "vocabulary and the recipe's settings back. If the change is meant, add "
        "checkpoint.check_data=false, or read the data from its start in a new run, with "
        "checkpoint.load and checkpoint.new_data=true."
    )


def lost_place(found: str) -> Refusal:
    """For a change after which a checkpoint's cursor has no meaning."""
    return Refusal(
        f"at the checkpoint the training data {found}, so the run's place in it is lost.\nPut the "
        "data back, or read it from its start in a new run, with checkpoint.load and "
        "checkpoint.new_data=true."
    )


def _agree(first: list[Digest], second: list[Digest]) -> bool:
    return len(first) == len(second) and all(map(Digest.matches, first, second))
