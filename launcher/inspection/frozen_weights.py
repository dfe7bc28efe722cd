"""Stop a run that writes to a `@frozen` model, since no checkpoint would hold the change."""

from collections.abc import Mapping

from torch import Tensor

from launcher.base.errors import Failure, some
from launcher.distributed.torch_internals.tensors import version
from launcher.distributed.torch_internals.tracing import is_fake
from launcher.distributed.transfers import read_scalars
from launcher.inspection.writes import bit_checksum


class FrozenWeightCheck:
    """Compares a weight with its first checksum once its version counter has moved.

    A write through `.data` moves no counter, so with `by_values` every weight is compared.
    """

    def __init__(self) -> None:
        self.by_values = False
        self._checksums: dict[str, int] = {}
        self._resident: dict[str, tuple[Tensor, int]] = {}  # with the version that was last seen
        self._is_same: dict[str, Tensor] = {}  # on the device, until `check` reads them together

    def remember(self, name: str, checksum: int) -> None:
        self._checksums[name] = checksum

    def watch(self, name: str, weight: Tensor) -> None:
        """For a weight that stays on the device."""
        self._resident[name] = weight, version(weight)

    def inspect_gathered(self, weights: Mapping[str, Tensor]) -> None:
        """For the copies of sharded weights, which began at version 0 and are about to go."""
        for name, weight in weights.items():
            if self.by_values or version(weight):
                self._compare(name, weight)

    def check(self) -> None:
        for name, (weight, seen) in self._resident.items():
            if self.by_values or version(weight) != seen:
                self._compare(name, weight)
                self.watch(name, weight)
        if not self._is_same:
            return
        compared, self._is_same = self._is_same, {}
        results = zip(compared, read_scalars(list(compared.values())), strict=True)
        if changed := [name for name, is_same in results if not is_same]:
            raise Failure(
                f"the recipe has changed {some(changed)}, of a @frozen model, which no checkpoint "
                "holds.\nMake a moving teacher a part of model(), with requires_grad_(False), and "
                "update it in an @after_step method."
            )

    def _compare(self, name: str, weight: Tensor) -> None:
        if name in self._checksums and not is_fake(weight):
            is_same = bit_checksum(weight.detach()) == self._checksums[name]
            self._is_same[name] = is_same & self._is_same.get(name, is_same)
