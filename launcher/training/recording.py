"""Note in run.json what has really been built, as a job begins its work."""

import math
import platform

from launcher.base.libraries import installed_version
from launcher.base.shipped import VERSION
from launcher.runs.plan import Plan
from launcher.runs.record import now
from launcher.training.learner import Learner
from launcher.training.progress import Progress

_LIBRARIES = ("torch", "hydra-core", "safetensors", "submitit", "deepspeed", "colossalai")


def record_start(plan: Plan, learner: Learner, progress: Progress) -> None:
    libraries = {name: installed_version(name) for name in _LIBRARIES}
    with plan.run.editing() as record:
        vars(record).update(plan.headline())
        record.overrides, record.pending_overrides = plan.overrides, None
        record.started = now()
        record.monitor, record.monitor_mode = plan.train.monitor, plan.train.monitor_mode
        record.first_step, record.last_step = progress.step, progress.last_step
        record.master_dtype = str(learner.strategy.master_dtype).removeprefix("torch.")
        record.parameters = sum(map(math.prod, learner.layout.shapes.values()))
        record.plugins = {
            role: f"{type(plugin).__module__}.{type(plugin).__qualname__}"
            for role, plugin in learner.strategy.plugins().items()
        }
        record.versions = {
            "launcher": VERSION,
            "python": platform.python_version(),
            **{name: version for name, version in libraries.items() if version},
        }
