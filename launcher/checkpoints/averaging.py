"""The mean of several checkpoints' weights, computed one tensor at a time."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from launcher.base.errors import Refusal, some
from launcher.checkpoints.reader import Reader

_OF_MODEL = ("weights", "buffers", "averaged", "ema", "ema_buffers")


class MeanReader(Reader):
    """Reads as the last of `readers` does, but each floating-point tensor of the model is a mean.

    The sum is in fp64, so a tensor that all have alike, such as a frozen one, stays as it is.
    """

    def __init__(self, readers: Sequence[Reader]) -> None:
        super().__init__(readers[-1].folder, readers[-1].manifest)
        self._readers = readers
        for reader in readers:
            ours, theirs = _shapes(self), _shapes(reader)
            if differing := sorted(k for k in ours | theirs if ours.get(k) != theirs.get(k)):
                raise Refusal(
                    f"{reader.folder} and {self.folder} differ in {some(differing, 3)}.\n"
                    "Average only checkpoints of one model, with the same train.ema."
                )

    def read(self, key: str) -> Tensor:
        if not (key.partition("/")[0] in _OF_MODEL and self.dtype(key).is_floating_point):
            return self._readers[-1].read(key)
        total = torch.zeros(self.shape(key), dtype=torch.float64)
        for reader in self._readers:
            total += reader.read(key)
        return total.div_(len(self._readers)).to(self.dtype(key))

    def parts(self, key: str, start: int = 0, size: int | None = None) -> Iterator[Tensor]:
        yield self.read(key).view(-1)[start:][:size]


def _shapes(reader: Reader) -> dict[str, list[int]]:
    return {key: reader.shape(key) for collection in _OF_MODEL for key in reader.keys(collection)}
