"""Note in run.json what has really been built, as a job begins its work."""

import math
import platform
from typing import Any

from launcher.base.libraries import installed_version
from launcher.base.shipped import VERSION
from launcher.records.plan import Plan
from launcher.records.record import Record, now
from launcher.training.runner import ModelRunner
from launcher.training.state import TrainerState

_LIBRARIES = ("torch", "hydra-core", "safetensors", "submitit", "deepspeed", "colossalai")


def record_start(plan: Plan, runner: ModelRunner, state: TrainerState, nodes: list[str]) -> None:
    libraries = {name: installed_version(name) for name in _LIBRARIES}
    with plan.run.editing() as record:
        vars(record).update(plan.headline())
        record.overrides, record.pending_overrides = plan.overrides, None
        if plan.code:
            record.code = _history(record, {"step": state.step, **plan.code})
        record.started, record.nodes, record.slow_ranks = now(), nodes, []
        record.monitor, record.monitor_mode = plan.train.monitor, plan.train.direction
        record.first_step, record.last_step = state.step, state.last_step
        record.master_dtype = str(runner.strategy.master_dtype).removeprefix("torch.")
        record.parameters = sum(map(math.prod, runner.layout.shapes.values()))
        record.plugins = {
            role: f"{type(plugin).__module__}.{type(plugin).__qualname__}"
            for role, plugin in runner.strategy.plugins().items()
        }
        record.versions = {
            "launcher": VERSION,
            "python": platform.python_version(),
            **{name: version for name, version in libraries.items() if version},
        }


def _history(record: Record, version: dict[str, Any]) -> list[dict[str, Any]]:
    """The versions of the code that have trained the steps which the run keeps, and this one."""
    unkept = {"snapshot": None, "git_commit": record.git_commit, "git_dirty": record.git_dirty}
    known = record.code or [{"step": 0, **unkept}] * bool(record.started)  # as in release 0.2
    earlier = [each for each in known if each["step"] < version["step"]]
    is_same = earlier and earlier[-1]["snapshot"] == version["snapshot"]
    return earlier if is_same else [*earlier, version]
