"""Drive a learning-rate schedule: one of ours, or one of torch's kind."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from launcher.base.errors import Refusal
from launcher.schedules import Schedule
from launcher.targets import Target, locate, parameters


def is_ours(scheduler: Target) -> bool:
    """Whether the schedule follows the run's length by itself."""
    target = scheduler.locate()
    return isinstance(target, type) and issubclass(target, Schedule)


def start_schedule(
    scheduler: Target, optimizer: Optimizer, updates: int, total: int
) -> Callable[[], None]:
    """Set the rates that follow `updates` updates. The result moves them on by one."""
    if not is_ours(scheduler):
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
    """Its state may hold any object, so it is brought up to date by replay, not from a file."""
    node = {name: _inner_unbuilt(value) for name, value in target.node.items()}
    scheduler = _given(optimizer, replace(target, node=node).bind(["optimizer"]))
    if (length := getattr(scheduler, "total_steps", None)) and length < total:
        raise Refusal(
            f"{target.path} ends after {length} steps, and the run has {total}.\n"
            "Use 'scheduler.total_steps=${total_steps:}', which is the run's real length."
        )
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
        for _ in range(updates):
            scheduler.step()
    step: Callable[[], None] = scheduler.step
    return step


def _inner_unbuilt(value: Any) -> Any:
    """Schedulers inside another, as in `SequentialLR`, cannot be built without the optimizer."""
    if isinstance(value, list):
        return list(map(_inner_unbuilt, value))
    if not isinstance(value, dict):
        return value
    is_inner = "_target_" in value and _is_scheduler(locate("scheduler", value["_target_"]))
    inner = {name: _inner_unbuilt(item) for name, item in value.items()}
    return {**inner, "_partial_": True} if is_inner else inner


def _given(optimizer: Optimizer, build: "partial[Any]") -> Any:
    """Call `build`, and first each unbuilt scheduler among its arguments, with the optimizer."""

    def built(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(built, value))
        is_inner = isinstance(value, partial) and _is_scheduler(value.func)
        return _given(optimizer, value) if is_inner else value

    arguments = {name: built(value) for name, value in build.keywords.items()}
    return build(optimizer=optimizer, **arguments)


def _is_scheduler(target: Any) -> bool:
    if isinstance(target, type):
        return issubclass(target, LRScheduler)
    return "optimizer" in parameters(target)[0]  # a function that makes one
