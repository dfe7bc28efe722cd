"""A short job of `verify`: its plan, and what it left."""

import copy
import math
from dataclasses import replace
from pathlib import Path

from launcher.checkpoints import manifest
from launcher.checkpoints.reader import Reader
from launcher.config.planning import checked_plan, draft_plan
from launcher.config.resolving import Composed
from launcher.runs.metrics import read_rows
from launcher.runs.plan import Plan
from launcher.verification.judgement import Trace, Tuning

UNTUNED = Tuning(lr=1.0, clip_norm=1.0, scale=1.0)


def plan_trial(job: Composed, folder: Path, tuning: Tuning) -> Plan:
    """The user's job, with clipped SGD: Adam would hide a gradient of the wrong size."""
    job = copy.deepcopy(job)
    config = job.config
    config["optimizer"] = {"_target_": "torch.optim.SGD", "lr": tuning.lr}
    config["scheduler"] = {"_target_": "launcher.schedules.Constant"}
    config["logger"] = {"_target_": "launcher.loggers.Logger"}
    config["cluster"] = {"_target_": "launcher.clusters.Local"}
    job.choices.update(optimizer="sgd", scheduler="constant", logger="none", cluster="local")
    config["train"].update(epochs=None, log_every=1, clip_norm=tuning.clip_norm, clip_value=None)
    config["checkpoint"].update(every=None, load=None, init_from=None)
    config["precision"].update(initial_scale=tuning.scale, half_init=None)
    config["dry_run"] = False
    job.deferred.clear()
    return checked_plan(replace(draft_plan(job, folder), training_only=True))


def read_trace(plan: Plan) -> Trace:
    folder = manifest.newest_first(plan.run.checkpoints)[0]
    reader = Reader(folder, manifest.read(folder))
    norms = [row["grad_norm"] for row in read_rows(plan.run.metrics)]
    return Trace(
        {name: reader.read(key) for name, key in reader.state_keys().items()},
        [math.nan if norm is None else norm for norm in norms],
    )
