"""`self.log`: values for a step's row, and values that are reduced over an epoch."""

import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from launcher.base.errors import Failure
from launcher.distributed.world import World
from launcher.lightning.accounts import is_metric
from launcher.lightning.internals import last_value, updates_of

_COMBINED: dict[str, Any] = {
    "mean": torch.add,
    "sum": torch.add,
    "min": torch.minimum,
    "max": torch.maximum,
}


class _Reduced(NamedTuple):
    """One name's values so far."""

    kind: str
    value: Tensor  # for a mean, the weighted sum
    weight: float

    def joined(self, other: "_Reduced") -> "_Reduced":
        value = _COMBINED[self.kind](self.value, other.value.to(self.value.device))
        return _Reduced(self.kind, value, self.weight + other.weight)

    def result(self) -> float:
        return self.value.item() / (self.weight if self.kind == "mean" else 1)


class Logs:
    """What has been logged in training, or in an evaluation. Each rank has its own samples'."""

    def __init__(self, package: str, has_steps: bool) -> None:
        self._size_of = importlib.import_module(f"{package}.utilities.data").extract_batch_size
        self._has_steps = has_steps
        self.of_pass: dict[str, Tensor] = {}
        self.has_metric_of_pass = False
        self.reduced: dict[str, _Reduced] = {}
        self._metrics: dict[str, Any] = {}
        self._order: dict[str, None] = {}
        self._batch: list[Any] = []  # that of the current pass, if there is one
        self._suffix = ""
        self.counts_hooks = True  # every rank runs a hook, and one rank's logs count

    @contextmanager
    def in_pass(self, batch: Any, loader: int | None = None) -> Iterator[None]:
        """`loader` is the batch's loader's number, if there are several."""
        self.of_pass, self._batch = {}, [batch]
        self._suffix = "" if loader is None else f"/dataloader_idx_{loader}"
        try:
            yield
        finally:
            self._batch, self._suffix = [], ""

    def log(
        self,
        name: str,
        value: Any,
        prog_bar: bool = False,
        logger: bool | None = None,
        on_step: bool | None = None,
        on_epoch: bool | None = None,
        reduce_fx: Any = "mean",
        *,
        add_dataloader_idx: bool = True,
        batch_size: int | None = None,
        **unneeded: Any,
    ) -> None:
        """`LightningModule.log`, with its defaults. All ranks count, as with `sync_dist`."""
        is_step = self._has_steps and bool(self._batch)
        on_step = is_step and on_step is not False
        on_epoch = not is_step or bool(on_epoch)
        name += self._suffix * add_dataloader_idx
        step_name, epoch_name = (
            (f"{name}_step", f"{name}_epoch") if on_step and on_epoch else [name] * 2
        )
        self._order[epoch_name] = None
        if is_metric(value):
            if on_epoch:
                self._metrics[epoch_name] = value
            if on_step and last_value(value) is not None:
                self.of_pass[step_name] = _number(name, last_value(value))
                self.has_metric_of_pass = True
            return
        number = _number(name, value)
        if on_step:
            self.of_pass[step_name] = number
        if on_epoch and (self._batch or self.counts_hooks):
            self._reduce(epoch_name, number, reduce_fx, batch_size)

    def _reduce(self, name: str, number: Tensor, reduce_fx: Any, batch_size: int | None) -> None:
        kind = str(getattr(reduce_fx, "__name__", reduce_fx)).lower().replace("avg", "mean")
        if kind not in _COMBINED:
            raise Failure(f"self.log({name!r}) has reduce_fx={kind}.\nUse mean, sum, min or max.")
        weight = 1.0
        if kind == "mean":
            weight = float(batch_size or (self._size_of(*self._batch) if self._batch else 1))
        new = _Reduced(kind, number.double() * weight, weight)
        self.reduced[name] = self.reduced[name].joined(new) if name in self.reduced else new

    def results(self, world: World) -> dict[str, float]:
        """The values over all ranks so far. The metrics must have all ranks' states."""
        mine = {name: each._replace(value=each.value.cpu()) for name, each in self.reduced.items()}
        joined: dict[str, _Reduced] = {}
        for rank in world.gather(mine):
            joined |= {
                n: joined[n].joined(each) if n in joined else each for n, each in rank.items()
            }
        values = {name: each.result() for name, each in joined.items()}
        with torch.autocast(world.device.type, enabled=False):
            for name, metric in self._metrics.items():
                if updates_of(metric):
                    values[name] = _number(name, metric.compute()).item()
        return {name: values[name] for name in {**self._order, **values} if name in values}

    def reset(self) -> None:
        for metric in self._metrics.values():
            metric.reset()
        self.reduced, self._metrics = {}, {}


def _number(name: str, value: Any) -> Tensor:
    try:
        return torch.as_tensor(value).detach().reshape(()).float()
    except (TypeError, ValueError, RuntimeError):
        raise Failure(
            f"self.log({name!r}) was given {value!r:.60}.\nGive one number, or a metric of one."
        ) from None
