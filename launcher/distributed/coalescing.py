"""One message, and one read of the device, for all the numbers that a step needs summed."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from launcher.distributed.transfers import download, upload
from launcher.distributed.world import World

GetNumbers = Callable[[], Sequence[float]]
OnSums = Callable[[list[float]], None]


class CoalescedAllReduce:
    """Numbers wait in it, and travel with the gradient's norm. All ranks must use it alike."""

    def __init__(self, world: World) -> None:
        self._world = world
        self._pending: list[tuple[GetNumbers, OnSums]] = []
        self._veto: Tensor | None = None  # until it is sent
        self.is_vetoed = False  # whether the latest veto has held, once it has been sent

    def add(self, numbers: GetNumbers, on_sums: OnSums) -> None:
        """`numbers` is asked as the message leaves. `on_sums` gets their sums over the ranks."""
        self._pending.append((numbers, on_sums))

    @property
    def has_veto(self) -> bool:
        """Whether a veto is waiting to be sent."""
        return self._veto is not None

    def veto_if(self, condition: Tensor) -> None:
        """Have `send` give NaN, which skips the step, if any rank's device finds this true."""
        self._veto = torch.where(condition, torch.nan, 0.0)

    def send(self, scalar: Tensor | None = None, *, is_part: bool = False) -> float:
        """Deliver what is enclosed. Returns `scalar`, or its sum if each rank's `is_part` of it."""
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
        if veto is not None:
            message[0] += veto
        value, *sums = download(world.sum(message)).tolist()
        if veto is not None:
            self.is_vetoed = math.isnan(value)
        for numbers, on_sums in pending:
            own, sums = sums[: len(numbers)], sums[len(numbers) :]
            on_sums(own)
        return float(value)

    def _pack(self, scalar: Tensor | None, numbers: list[float]) -> Tensor:
        """The scalar and then the numbers, on the device. Making it does not wait for that."""
        device = self._world.device
        dtype = torch.float32 if device.type == "hpu" else torch.float64
        on_host = scalar.item() if scalar is not None and scalar.is_cpu else 0
        message = upload(torch.tensor([on_host, *numbers], dtype=dtype), device)
        if scalar is not None and not scalar.is_cpu:
            message[0] = scalar
        return message
