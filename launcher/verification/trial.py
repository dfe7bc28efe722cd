"""Plan the short trial jobs of `verify` and `doctor`, and read their results."""

import copy
import math
from dataclasses import replace
from pathlib import Path

from launcher.checkpoints import manifest
from launcher.checkpoints.reader import Reader
from launcher.config.planning import checked_plan, draft_plan
from launcher.config.resolving import ResolvedJob
from launcher.records.metrics import read_rows
from launcher.records.plan import Plan, Trial
from launcher.records.settings import without_origin
from launcher.verification.judgement import TrainingResult, Tuning

UNTUNED = Tuning(lr=1.0, clip_norm=1.0, scale=1.0)


def with_sgd(job: ResolvedJob, tuning: Tuning) -> ResolvedJob:
    """Switch the job to clipped SGD, since Adam would hide a gradient of the wrong scale."""
    job = copy.deepcopy(job)
    config = job.config
    config["optimizer"] = {"_target_": "torch.optim.SGD", "lr": tuning.lr}
    config["optimizers"] = {}
    config["scheduler"] = {"_target_": "launcher.schedules.Constant"}
    job.choices.update(optimizer="sgd", scheduler="constant")
    job.deferred.clear()
    config["train"].update(clip_norm=tuning.clip_norm, clip_value=None)
    config["precision"].update(initial_scale=tuning.scale, half_init=None)
    return job


def plan_trial(
    job: ResolvedJob,
    folder: Path,
    trial: Trial,
    ranks: int | None = None,
    eval_every: int | None = None,
) -> Plan:
    """Plan the job as a local run from step 0, without a logger, callbacks or periodic saves."""
    job = copy.deepcopy(job)
    config = job.config
    config["logger"] = {"_target_": "launcher.loggers.Logger"}
    config["cluster"] = {"_target_": "launcher.clusters.Local"}
    job.choices.update(logger="none", cluster="local")
    config["train"].update(epochs=None, log_every=1, eval_every=eval_every, patience=None)
    config["train"].update(ema_start=0, ema_buffers=False, ema_only=False)
    config["checkpoint"].update(without_origin(), every=None, keep_every=None, export="last")
    config["train"].update(profile=None, allow_split_dependence=True)  # `verify` diagnoses it
    if config["train"]["micro_batch_size"] == "auto":  # the jobs must all split a batch alike
        config["train"]["micro_batch_size"] = None
    if ranks:
        config["hardware"]["devices"], config["strategy"]["tensor_parallel"] = ranks, None
    config["callbacks"] = {}  # they change no weight, and may have external side effects
    config["dry_run"] = config["debug"] = False
    return checked_plan(replace(draft_plan(job, folder), trial=trial))


def read_result(plan: Plan) -> TrainingResult:
    folder = manifest.newest_first(plan.run.checkpoints)[0]
    reader = Reader(folder, manifest.read(folder))
    keys = [f"{phase}_grad_norm" for phase in reader.manifest.get("phase_names", [])] or [
        "grad_norm"
    ]
    norms = [row[key] for row in read_rows(plan.run.metrics) for key in keys if key in row]
    state = {name: reader.read(key) for name, key in reader.state_keys().items()}
    return TrainingResult(
        state | {key: reader.read(key) for key in reader.keys("ema")},
        [math.nan if norm is None else norm for norm in norms],
        {name: math.nan if v is None else v for name, v in plan.run.load().evaluation.items()},
    )
