"""The implementation of `LightningModule.log`: per-step values, and reductions over an epoch."""

import importlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from launcher.base.errors import Failure
from launcher.distributed.world import World
from launcher.lightning.internals import last_value, updates_of
from launcher.lightning.module_state import is_metric

_REDUCTIONS: dict[str, Any] = {
    "mean": torch.add,
    "sum": torch.add,
    "min": torch.minimum,
    "max": torch.maximum,
}


class _RunningValue(NamedTuple):
    """The running reduction of one logged name. `kind` is mean, sum, min or max."""

    kind: str
    value: Tensor  # for a mean, the weighted sum
    weight: float

    @classmethod
    def of(cls, kind: str, number: Tensor, weight: float) -> "_RunningValue":
        return cls(kind, number.double() * (weight if kind == "mean" else 1), weight)

    def merged(self, other: "_RunningValue") -> "_RunningValue":
        value = _REDUCTIONS[self.kind](self.value, other.value.to(self.value.device))
        return _RunningValue(self.kind, value, self.weight + other.weight)

    def result(self) -> Tensor:
        return self.value / self.weight if self.kind == "mean" else self.value


Values = dict[str, _RunningValue]


class _LogDestination(NamedTuple):
    """The names under which a training step's value is logged for the step and for the epoch."""

    step_name: str | None
    epoch_name: str | None
    weight: float | None  # the global batch's, if the module passes the loader's batch size


class Logs:
    """Collects the `self.log` calls of training, or of one evaluation, for `ModuleSteps`.

    Values are reduced from a pass (one micro-batch) to a step, and from steps to an epoch. Each
    rank holds the values of its own samples until `end_step` or `results` gathers them.
    """

    def __init__(self, package: str, is_training: bool, batch_size: int | None) -> None:
        self._size_of = importlib.import_module(f"{package}.utilities.data").extract_batch_size
        self._is_training, self._batch_size = is_training, batch_size
        self.world = World(0, 1, torch.device("cpu"))
        self.of_pass: dict[str, Tensor] = {}
        self.non_mean_names: set[str] = set()  # names that averaging over micro-batches gets wrong
        self.of_step: Values = {}
        self.of_epoch: Values = {}
        self._destinations: dict[str, _LogDestination] = {}
        self._metrics: dict[str, tuple[Any, bool]] = {}  # a `Metric`, and its `on_epoch`
        self._order: dict[str, None] = {}
        self._batch: list[Any] = []  # holds the current pass's batch, and is empty outside one
        self._suffix = ""
        self.of_hooks: dict[str, Tensor] | None = None  # for the step's row, in a batch's hooks

    @contextmanager
    def in_pass(self, batch: Any, loader: int | None = None) -> Iterator[None]:
        """Wrap one `*_step` call. `loader` is the `dataloader_idx`, if there are several."""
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
        **ignored: Any,
    ) -> None:
        """`LightningModule.log`, with its defaults. It always acts as with `sync_dist=True`."""
        is_step = self._is_training and bool(self._batch)
        has_row = is_step or self.of_hooks is not None
        on_step = has_row if on_step is None else on_step
        on_epoch = not has_row if on_epoch is None else on_epoch
        step_name, epoch_name = (
            name + ending * (on_step and on_epoch) + self._suffix * add_dataloader_idx
            for ending in ("_step", "_epoch")
        )
        on_step, on_epoch = on_step and has_row, on_epoch or not has_row
        self._order[epoch_name] = None
        kind = _reduction_name(name, reduce_fx)
        if on_step and is_step and (kind != "mean" or is_metric(value)):
            self.non_mean_names.add(step_name)
        if is_metric(value):
            self._metrics[epoch_name] = value, on_epoch
            if not on_step or (value := last_value(value)) is None:
                return
            on_epoch = False
        number = _as_scalar(name, value)
        if is_step:
            whole = batch_size if batch_size == self._batch_size else None
            self._destinations[name] = _LogDestination(
                step_name if on_step else None, epoch_name if on_epoch else None, whole
            )
            self.of_pass |= {step_name: number} if on_step else {}
            weight = self.current_batch_size() if whole else batch_size or self.current_batch_size()
            _add(self.of_step, name, _RunningValue.of(kind, number, weight))
            return
        if on_step and self.of_hooks is not None:
            self.of_hooks[step_name] = number
        if on_epoch and (self._batch or self.world.rank == 0):  # all ranks run a hook
            _add(
                self.of_epoch,
                epoch_name,
                _RunningValue.of(kind, number, batch_size or self.current_batch_size()),
            )

    def current_batch_size(self) -> float:
        with suppress(Exception):  # a batch of strings has no size that Lightning could find
            return float(self._size_of(*self._batch)) if self._batch else 1.0
        return 1.0

    def end_step(self) -> dict[str, Tensor]:
        """Reduce the step's values over all ranks, add them to the epoch's, and return them."""
        local, self.of_step, values = self.of_step, {}, {}
        for name, whole in self._reduce_over_ranks(local).items():
            destination = self._destinations[name]
            if destination.step_name:
                values[name] = values[destination.step_name] = whole.result().float()
            if destination.epoch_name and self.world.rank == 0:
                weight = destination.weight or whole.weight
                _add(
                    self.of_epoch,
                    destination.epoch_name,
                    _RunningValue.of(whole.kind, whole.result(), weight),
                )
        return values

    def _reduce_over_ranks(self, local: Values) -> Values:
        if self.world.size == 1:
            return local
        merged: Values = {}
        on_host = {name: each._replace(value=each.value.cpu()) for name, each in local.items()}
        for values, destinations in self.world.gather((on_host, self._destinations)):
            self._destinations = destinations | self._destinations
            for name, each in values.items():
                _add(merged, name, each)
        return merged

    def results(self) -> dict[str, float]:
        """Return the epoch's values so far. The caller must first merge each `Metric`'s state."""
        values = {
            name: each.result().item()
            for name, each in self._reduce_over_ranks(self.of_epoch).items()
        }
        with torch.autocast(self.world.device.type, enabled=False):
            for name, (metric, is_shown) in self._metrics.items():
                if is_shown and updates_of(metric):
                    values[name] = _as_scalar(name, metric.compute()).item()
        return {name: values[name] for name in {**self._order, **values} if name in values}

    def reset(self) -> None:
        for metric, _ in self._metrics.values():
            metric.reset()
        self.of_epoch, self._metrics = {}, {}


def with_plain_names(results: Mapping[str, Any]) -> dict[str, Any]:
    """Add "loss" as an alias of "loss_epoch", and so on, as Lightning does."""
    return {**{name.replace("_epoch", ""): value for name, value in results.items()}, **results}


def _add(values: Values, name: str, new: _RunningValue) -> None:
    values[name] = values[name].merged(new) if name in values else new


def _reduction_name(name: str, reduce_fx: Any) -> str:
    kind = str(getattr(reduce_fx, "__name__", reduce_fx)).lower().replace("avg", "mean")
    if kind not in _REDUCTIONS:
        raise Failure(f"self.log({name!r}) has reduce_fx={kind}.\nUse mean, sum, min or max.")
    return kind


def _as_scalar(name: str, value: Any) -> Tensor:
    try:
        return torch.as_tensor(value).detach().reshape(()).float()
    except (TypeError, ValueError, RuntimeError):
        raise Failure(
            f"self.log({name!r}) was given {value!r:.60}.\nGive one number, or a metric of one."
        ) from None
