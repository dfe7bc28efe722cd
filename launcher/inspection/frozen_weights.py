"""Stop a run that writes to a `@frozen` model, since no checkpoint would hold the change."""

from collections.abc import Mapping

from torch import Tensor, nn

from launcher.base.errors import Failure, some
from launcher.distributed.torch_internals.tensors import version
from launcher.distributed.torch_internals.tracing import is_fake
from launcher.distributed.transfers import read_scalars
from launcher.inspection.writes import bit_checksum
from launcher.model.weights import named_tensors


class FrozenWeightCheck:
    """Compares a weight with its first checksum once its version counter has moved.

    A write through `.data` moves no counter, and nor does putting another tensor in a weight's
    place. So with `by_values`, every weight is looked up again and compared.
    """

    def __init__(self, models: Mapping[str, nn.Module]) -> None:
        self.by_values = False
        self._models = models
        self._checksums: dict[str, Tensor] = {}
        self._resident: dict[str, tuple[Tensor, int]] = {}  # with the version that was last seen
        self._is_same: dict[str, Tensor] = {}  # on the device, until `check` reads them together

    def remember(self, name: str, weight: Tensor) -> None:
        """`weight` must be on the device, whose integers may be narrower than the host's."""
        self._checksums[name] = bit_checksum(weight)

    def watch(self, name: str, weight: Tensor) -> None:
        """For a weight that stays on the device."""
        self._resident[name] = weight, version(weight)

    def inspect_gathered(self, weights: Mapping[str, Tensor]) -> None:
        """For the copies of sharded weights, which began at version 0 and are about to go."""
        for name, weight in weights.items():
            if self.by_values or version(weight):
                self._compare(name, weight)

    def check(self) -> None:
        current = self._look_up() if self.by_values else {}
        for name, (weight, seen) in self._resident.items():
            if self.by_values or version(weight) != seen:
                self._compare(name, current.get(name, weight))
                self.watch(name, weight)
        if not self._is_same:
            return
        compared, self._is_same = self._is_same, {}
        results = zip(compared, read_scalars(list(compared.values())), strict=True)
        if changed := [name for name, is_same in results if not is_same]:
            raise Failure(
                f"the recipe has changed {some(changed)}, of a @frozen model, which no checkpoint "
                "holds.\nMake a change that is needed only once in the @frozen method. Make a "
                "moving teacher a part of model(), with requires_grad_(False), and update it in "
                "an @after_step method."
            )

    def _look_up(self) -> dict[str, Tensor]:
        return {
            f"{name}.{key}": tensor
            for name, model in self._models.items()
            for key, tensor in named_tensors(model).items()
        }

    def _compare(self, name: str, weight: Tensor) -> None:
        if (first := self._checksums.get(name)) is not None and not is_fake(weight):
            is_same = bit_checksum(weight.detach().to(first.device)) == first
            self._is_same[name] = is_same & self._is_same.get(name, is_same)
