"""Drive a learning-rate schedule: a launcher `Schedule`, or a torch or timm scheduler."""

import inspect
import itertools
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import ChainedScheduler, OneCycleLR, SequentialLR

from launcher.base.errors import Refusal, Unsupported
from launcher.optim.factory import rejecting
from launcher.schedules import Schedule
from launcher.targets import Target, locate


def follows_length(scheduler: Target) -> bool:
    """Whether the target is a launcher `Schedule`, which is given the run's length."""
    target = scheduler.locate()
    return isinstance(target, type) and issubclass(target, Schedule)


def check_schedule(scheduler: Target) -> None:
    """Validate the scheduler's config keys, without building it."""
    replace(scheduler, node=_with_partial_members(scheduler.node)).check(["optimizer"])


class LRScheduler:
    """Sets one optimizer's learning rates. `TrainStep` steps it unless the step was skipped.

    A group's rate is the schedule's, times the group's `lr_scale`, times a common ratio that
    `scheduler=plateau` lowers.
    """

    def __init__(
        self,
        scheduler: Target,
        optimizer: Optimizer,
        updates: int,
        total: int,
        scales: Sequence[float] = (),
    ) -> None:
        """Fast-forward the schedule by `updates` of `total`. `scales` has each `lr_scale`."""
        self._optimizer, self._ratio = optimizer, 1.0
        self._scales = scales if set(scales) - {1} else []
        self._advance = _start(scheduler, optimizer, updates, total)
        self._unscaled_rates: list[Any] = []  # the schedule's rates, while scaled ones are set
        if self._scales and len(scales) != len(optimizer.param_groups):
            raise Refusal(
                f"{type(optimizer).__name__} regroups its parameters, so lr_scale cannot be "
                "applied.\nGive each group an lr instead."
            )
        self._scale()

    def step(self) -> None:
        """Advance the schedule by one update."""
        self._unscale()  # many schedulers work from the rate that they last set
        self._advance()
        self._scale()

    def lower_to(self, ratio: float) -> None:
        """From now on, use this ratio of the schedule's rates."""
        self._unscale()
        self._ratio = ratio
        self._scale()

    def _scale(self) -> None:
        if self._scales or self._ratio != 1:
            groups = self._optimizer.param_groups
            self._unscaled_rates = [group["lr"] for group in groups]
            for group, scale in zip(groups, self._scales or [1] * len(groups), strict=True):
                group["lr"] = group["lr"] * scale * self._ratio

    def _unscale(self) -> None:
        for group, rate in zip(self._optimizer.param_groups, self._unscaled_rates, strict=False):
            group["lr"] = rate
        self._unscaled_rates = []


def _start(scheduler: Target, optimizer: Optimizer, updates: int, total: int) -> Callable[[], None]:
    if not follows_length(scheduler):
        return _start_torch_scheduler(scheduler, optimizer, updates, total)
    schedule = scheduler.build(Schedule)
    peaks = [(group, group["lr"]) for group in optimizer.param_groups]
    done = updates - 1

    def advance() -> None:
        nonlocal done
        done += 1
        factor = schedule.factor(done, total)
        for group, peak in peaks:
            group["lr"] = peak * factor

    advance()
    return advance


def _start_torch_scheduler(
    target: Target, optimizer: Optimizer, updates: int, total: int
) -> Callable[[], None]:
    """Build a scheduler and replay `updates` steps, since its state may be impossible to save."""
    build = replace(target, node=_with_partial_members(target.node)).bind(["optimizer"])
    with rejecting(target):
        scheduler = _build_scheduler(build, optimizer)
    if isinstance(scheduler, OneCycleLR) and (length := scheduler.total_steps) < total:
        raise Refusal(
            f"{target.path} ends after {length} steps, and the run has {total}.\n"
            "Use 'scheduler.total_steps=${total_steps:}', which is the run's real length."
        )
    step = _step_function(scheduler, target.path)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
        for _ in range(updates):
            step()
    return step


def _step_function(scheduler: Any, path: str) -> Callable[[], None]:
    """Return the function that advances a torch or timm scheduler by one update."""
    if hasattr(scheduler, "step_update") and "plateau" not in path.lower():  # a timm scheduler
        if getattr(scheduler, "t_in_epochs", False):
            raise Refusal(
                f"{path} counts in epochs, and a schedule here counts updates.\nAdd "
                "+scheduler.t_in_epochs=false, and give its lengths in steps, as in "
                "'scheduler.t_initial=${total_steps:}'."
            )
        counts = itertools.count(1)
        return lambda: scheduler.step_update(next(counts))
    try:
        inspect.signature(scheduler.step).bind()
    except TypeError:
        raise Unsupported(
            f"{path} follows a metric or an epoch, and a schedule here follows the step count.\n"
            "Use scheduler=plateau, or another whose step() needs no argument."
        ) from None
    step: Callable[[], None] = scheduler.step
    return step


def _is_container(target: Any) -> bool:
    return isinstance(target, type) and issubclass(target, SequentialLR | ChainedScheduler)


def _with_partial_members(node: Mapping[str, Any]) -> dict[str, Any]:
    """Defer the members of `SequentialLR` or `ChainedScheduler` until the optimizer exists."""
    members = node.get("schedulers")
    if not (_is_container(locate("scheduler", node.get("_target_"))) and isinstance(members, list)):
        return dict(node)
    return {
        **node,
        "schedulers": [{**_with_partial_members(m), "_partial_": True} for m in members],
    }


def _build_scheduler(build: "partial[Any]", optimizer: Optimizer) -> Any:
    if not (_is_container(build.func) and "schedulers" in build.keywords):
        return build(optimizer=optimizer)
    members = [_build_scheduler(member, optimizer) for member in build.keywords["schedulers"]]
    return build(optimizer=optimizer, schedulers=members)
