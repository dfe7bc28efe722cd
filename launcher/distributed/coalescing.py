"""One all-reduce, and one read of the device, for all the scalars that a step needs summed."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from launcher.distributed.transfers import download, upload
from launcher.distributed.world import World

GetNumbers = Callable[[], Sequence[float]]
OnSums = Callable[[list[float]], None]


class CoalescedAllReduce:
    """Packs scalars into the gradient norm's all-reduce, to save collectives.

    Each strategy has one, as `strategy.coalesced`. During a step, the trainer and the strategy
    `add` their flags, and `Strategy.grad_norm` calls `send`. All ranks must make the same calls in
    the same order.
    """

    def __init__(self, world: World) -> None:
        self._world = world
        self._pending: list[tuple[GetNumbers, OnSums]] = []
        self._veto: Tensor | bool | None = None  # until it is sent
        self.is_vetoed = False  # whether the last `send` that carried a veto returned NaN

    def add(self, numbers: GetNumbers, on_sums: OnSums) -> None:
        """Queue scalars. `send` calls `numbers` for them, and then `on_sums` with their sums."""
        self._pending.append((numbers, on_sums))

    @property
    def has_veto(self) -> bool:
        """Whether `veto_if` has been called since the last `send`."""
        return self._veto is not None

    def veto_if(self, condition: Tensor | bool) -> None:
        """Make the next `send` return NaN, which skips the update, if this is true on any rank.

        A tensor stays on the device, so the host does not wait for it.
        """
        self._veto = condition

    def send(self, scalar: Tensor | None = None, *, is_part: bool = False) -> float:
        """All-reduce whatever is queued, and return `scalar` as a float.

        With `is_part`, the result is the sum of the ranks' scalars. Without it, they must already
        be equal, and there is no collective unless something is queued.
        """
        world, (veto, self._veto) = self._world, (self._veto, None)
        if not (self._pending or veto is not None or (is_part and world.size > 1)):
            return 0.0 if scalar is None else download(scalar).item()
        pending, self._pending = (
            [(get_numbers(), on_sums) for get_numbers, on_sums in self._pending],
            [],
        )
        message = self._pack(
            scalar if is_part or world.rank == 0 else None,
            [number for numbers, _ in pending for number in numbers],
        )
        if veto is not None and veto is not False:
            message[0] += math.nan if veto is True else torch.where(veto, torch.nan, 0.0)
        value, *sums = download(world.sum(message)).tolist()
        if veto is not None:
            self.is_vetoed = math.isnan(value)
        for numbers, on_sums in pending:
            own, sums = sums[: len(numbers)], sums[len(numbers) :]
            on_sums(own)
        return float(value)

    def _pack(self, scalar: Tensor | None, numbers: list[float]) -> Tensor:
        """The scalar and then the numbers in one device tensor, without waiting for the device."""
        device = self._world.device
        dtype = torch.float32 if device.type == "hpu" else torch.float64
        message = torch.tensor([0, *numbers], dtype=dtype)
        if scalar is not None and scalar.is_cpu:
            message[0] = scalar
        message = upload(message, device)
        if scalar is not None and not scalar.is_cpu:
            message[0] = scalar
        return message
