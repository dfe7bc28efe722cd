"""Note in run.json what has really been built, as a job begins and ends its work."""

import hashlib
import math
import os
import platform
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from launcher.base.errors import some
from launcher.base.libraries import installed_version
from launcher.base.notices import notice
from launcher.base.shipped import VERSION
from launcher.records.packages import save_packages
from launcher.records.plan import Plan
from launcher.records.record import Record, now
from launcher.training.runner import ModelRunner
from launcher.training.state import TrainerState

_LIBRARIES = ("torch", "hydra-core", "safetensors", "submitit", "deepspeed", "colossalai")
_STANDARD_LIBRARY = os.path.dirname(os.__file__)  # noqa: PTH120
_NOT_OF_PROJECT = ("launcher", "torch", "__main__", "__mp_main__")  # torch generates modules


def record_start(
    plan: Plan,
    runner: ModelRunner,
    state: TrainerState,
    nodes: list[str],
    origin: Mapping[str, str] | None = None,
) -> None:
    """`origin` has the digest of the weights that the run starts from, which later jobs keep."""
    libraries = {name: installed_version(name) for name in _LIBRARIES}
    save_packages(plan.run)
    modules = _project_modules(plan)
    with plan.run.editing() as record:
        vars(record).update(plan.headline())
        latest = {each.partition("=")[0].lstrip("+"): each for each in record.overrides}
        repeated = {each.lstrip("+") for each in latest.values()}  # as by a script that loops
        changes = [
            each for each in record.pending_overrides or () if each.lstrip("+") not in repeated
        ]
        if changes and state.step:
            record.resumes.append({"step": state.step, "overrides": changes})
        record.overrides, record.pending_overrides = plan.overrides, None
        kept = {k: v for k, v in (record.data_files or {}).items() if k.startswith("checkpoint.")}
        record.modules = modules
        record.data_files = state.data.get("data_files", {}) | kept | dict(origin or {})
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


def record_end(plan: Plan, peak_memory: int) -> None:
    """A module that is imported only in training is added. One that is known keeps its digest."""
    modules = _project_modules(plan, known=plan.run.load().modules)
    plan.run.update(peak_memory=peak_memory, modules=modules, notices=list(plan.notices))


def _project_modules(plan: Plan, known: dict[str, str] | None = None) -> dict[str, str]:
    """A digest of each imported module that is the user's own, or a shipped recipe."""
    digests = dict(known or {})
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if name not in digests and isinstance(file, str) and _is_of_project(name, file):
            with suppress(OSError):
                digests[name] = hashlib.sha256(Path(file).read_bytes()).hexdigest()[:12]
    # A snapshot has only a link to what git ignores, and a local run's has no shipped recipes.
    expected = plan.expected_modules
    if changed := sorted(
        name for name in digests if expected.get(name, digests[name]) != digests[name]
    ):
        notice(
            f"warning: {some(changed)} differs from the earlier run's, which kept no copy of it."
        )
    return digests


def _is_of_project(name: str, file: str) -> bool:
    if name.startswith("launcher.recipes."):
        return True
    is_installed = "-packages/" in file or file.startswith(_STANDARD_LIBRARY)
    return not is_installed and name.partition(".")[0] not in _NOT_OF_PROJECT


def _history(record: Record, version: dict[str, Any]) -> list[dict[str, Any]]:
    """The versions of the code that have trained the steps which the run keeps, and this one."""
    unkept = {"snapshot": None, "git_commit": record.git_commit, "git_dirty": record.git_dirty}
    known = record.code or [{"step": 0, **unkept}] * bool(record.started)  # as in release 0.2
    earlier = [each for each in known if each["step"] < version["step"]]
    is_same = earlier and earlier[-1]["snapshot"] == version["snapshot"]
    return earlier if is_same else [*earlier, version]
