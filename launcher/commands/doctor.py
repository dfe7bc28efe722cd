"""Find out whether this machine, or a cluster's partition, works: by a short, real job on it.

It takes the overrides of a training job. Lists such as strategy=ddp,fsdp choose what is tried.
"""

import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from launcher.base.errors import Exit, Failure, Refusal, Unsupported, labelled
from launcher.base.libraries import import_torch
from launcher.clusters import liveness
from launcher.clusters.base import Cluster, JobEvents
from launcher.clusters.slurm import queue, site
from launcher.clusters.slurm.cluster import Slurm
from launcher.clusters.slurm.stopping import ENDED_BY_WARNING
from launcher.commands.arguments import add_overrides, parser_for
from launcher.commands.launch import launch, on_rank_zero
from launcher.config.compose import Composer
from launcher.config.overrides import expand, key_of
from launcher.config.planning import checked_plan, draft_plan, unchecked_plan
from launcher.config.resolving import ResolvedJob, resolve
from launcher.records.folder import RunFolder
from launcher.records.outputs import claim
from launcher.records.plan import Plan, Trial
from launcher.records.record import Headline, Record
from launcher.records.stored import save_plan
from launcher.reports import table
from launcher.reports.display import Display, describe_failure, shown_path
from launcher.verification.doctor.findings import WARNING, CheckResult, read_findings

_PACKAGE = "launcher.verification.doctor"
_SINGLE_VALUED = ("cluster", "hardware")
_MINUTES, _TIMEOUT_SECONDS = 10, 120
_NOT_STARTED_ADVICE = (
    "If there is no log, the nodes cannot see this folder: use one on a shared file system, with "
    "hydra.run.dir. Otherwise see that cluster.setup works, and that they can run this Python."
)
_INTERRUPTED_ADVICE = (
    "If ranks waited for one another, NCCL_DEBUG=INFO shows why; export NCCL_SOCKET_IFNAME and "
    "GLOO_SOCKET_IFNAME in cluster.setup to name the network between the nodes."
)


class _QueueDisplay(Display):
    """Shows the job's progress through the queue, but not its result, which the report gives."""

    def introduce(self, jobs: list[Headline]) -> None:
        job = jobs[0]
        self.say(
            f"examining cluster={job.cluster} hardware={job.hardware} with {job.world_size} rank(s)"
        )

    def show(self, run: RunFolder, record: Record, *, over: bool) -> None:
        if not over:
            super().show(run, record, over=False)


def main(argv: list[str]) -> int:
    parser = parser_for("doctor", __doc__)
    add_overrides(parser)
    args = parser.parse_intermixed_args(argv)
    return on_rank_zero(lambda: _doctor(Composer(args.config_dir), args.overrides))


def _doctor(composer: Composer, overrides: list[str]) -> Exit:
    given_keys = set(map(key_of, overrides))
    everything = {"strategy": ",".join(composer.options("strategy")), "precision": "32,16,bf16"}
    defaults = [f"{key}={values}" for key, values in everything.items() if key not in given_keys]
    configs = list(map(composer.compose, expand([*defaults, *overrides], composer.loader)))
    folder = Path("outputs/doctor", time.strftime("%Y-%m-%d-%H-%M-%S"))
    is_chosen = "hydra.run.dir" in given_keys
    with claim(Path(configs[0].hydra.run.dir) if is_chosen else folder, may_rename=True) as top:
        jobs = [resolve(config, top) for config in configs]
        if any(job.config[key] != jobs[0].config[key] for job in jobs for key in _SINGLE_VALUED):
            raise Refusal(
                "doctor runs one job.\nRun it once for each cluster, partition or hardware."
            )
        cluster = unchecked_plan(jobs[0], top).settings.cluster.build(Cluster)
        import_torch()
        layout = {k: v for k, v in _layout(cluster).items() if f"hardware.{k}" not in given_keys}
        checkups = [_as_checkup(job, cluster, layout) for job in jobs]
        cases = list(_cases(checkups, top, is_chosen={"strategy", "precision"} <= given_keys))
        plan = replace(cases[0], folder=str(top), entry=f"{_PACKAGE}.job:examine", notices=[])
        for case in [] if plan.settings.dry_run else cases:
            case.run.create(Record())
            save_plan(case)
        if not launch([plan], top, JobEvents(), display=_QueueDisplay({})):
            return Exit.OK
    return _report(plan)


def _layout(cluster: Cluster) -> dict[str, int]:
    """Two ranks where there is room for them, on two nodes if possible."""
    import torch

    if cluster.runs_here:
        return {"devices": 1 if torch.cuda.device_count() == 1 else 2}
    with suppress(Failure):
        if isinstance(cluster, Slurm):
            count = sum(node.number for node in site.nodes(cluster.partition, cluster.clusters()))
            return {"nodes": 2} if count > 1 else {}
    return {}


def _as_checkup(job: ResolvedJob, cluster: Cluster, layout: dict[str, int]) -> ResolvedJob:
    """The job with the user's hardware and cluster, and the doctor's own recipe and settings."""
    from launcher.verification.doctor.checkup import STEPS, TUNING
    from launcher.verification.doctor.job import WARNING_AFTER
    from launcher.verification.trial import with_sgd

    job = with_sgd(job, TUNING)
    config, hardware = job.config, job.config["hardware"]
    hardware |= {key: max(count, hardware[key] or 1) for key, count in layout.items()}
    hardware["min_nodes"] = None
    size = 8 * (hardware["devices"] or 1) * (hardware["nodes"] or 1) - 1  # uneven shares
    config["recipe"] = {"_target_": f"{_PACKAGE}.checkup.Checkup", "batch_size": size}
    config["callbacks"] = {}
    config["logger"], config["checkpoint"] = {"_target_": "launcher.loggers.Logger"}, {}
    config["train"] = {
        "steps": STEPS,
        "batch_size": size,
        "micro_batch_size": 4,
        "shuffle": False,
        "clip_norm": TUNING.clip_norm,
        "log_every": 1,
        "timeout": _TIMEOUT_SECONDS,
        **{key: config["train"][key] for key in ("compile", "activation_checkpointing", "workers")},
    }
    job.choices.update(recipe="checkup", logger="none")
    config["cluster"].update(wait=True, signal_seconds=None, max_restarts=0, after=None)
    if isinstance(cluster, Slurm):  # the warning of the time limit is to come early in the job
        seconds = min(cluster.seconds() or 60 * _MINUTES, 60 * _MINUTES)
        warning = {"signal_seconds": seconds - WARNING_AFTER, "max_requeues": 0}
        config["cluster"].update(warning, time=str(seconds // 60))
    return job


def _cases(jobs: list[ResolvedJob], top: Path, is_chosen: bool) -> Iterator[Plan]:
    """The plans of the supported jobs. With `is_chosen`, the user is told of every one left out."""
    refusals = []
    for number, job in enumerate(jobs):
        try:
            draft = draft_plan(job, top / "cases" / f"{number:03d}")
            yield checked_plan(replace(draft, trial=Trial()))
        except Refusal as error:
            refusals.append(error)
    if len(refusals) == len(jobs):
        raise min(refusals, key=lambda error: isinstance(error, Unsupported))
    for cause in dict.fromkeys(
        str(e) for e in refusals if is_chosen or not isinstance(e, Unsupported)
    ):
        print(labelled("left out", cause))


def _has_failed(record: Record) -> bool:
    jobs = queue.in_queue([str(record.job_id)], record.slurm_cluster) or {}
    return any(job.state == "FAILED" for job in jobs.values())


def _report(plan: Plan) -> Exit:
    (record,) = liveness.observe([plan.run])
    findings = read_findings(plan.run.path)
    if record.state != "completed":
        name = next((name for name, found in findings.items() if found.word == "begun"), "start")
        cause = describe_failure(plan.run, record) if record.error else f"it was {record.state}"
        fix = (
            ""
            if record.refused
            else _INTERRUPTED_ADVICE
            if record.attempt or findings
            else _NOT_STARTED_ADVICE
        )
        findings[name] = CheckResult("FAILED", table.note(record) or cause, f"{cause}\n{fix}")
    elif WARNING in findings and _has_failed(record):  # though its ranks have come to their end
        findings[WARNING] = CheckResult("FAILED", "the signal has ended the job", ENDED_BY_WARNING)
    rows = [
        {"check": name, "result": found.word, "found": found.detail.partition("\n")[0]}
        for name, found in findings.items()
    ]
    print(f"\n{table.as_text(rows)}\n")
    failed = {name: found for name, found in findings.items() if found.word == "FAILED"}
    for name, found in failed.items():
        print(table.printable(labelled(name, found.fix)) + "\n")
    verdict = f"{len(failed)} of {len(findings)} checks failed" if failed else "no check failed"
    print(f"{verdict}; the findings and the logs are in {shown_path(plan.run.path)}")
    return Exit.FAILED if failed else Exit.OK
