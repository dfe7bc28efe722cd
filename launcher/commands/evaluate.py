"""Evaluate a run's weights, or those of each job of a sweep. It trains nothing."""

import itertools
import json
import sys
from argparse import ArgumentParser, Namespace
from contextlib import ExitStack, redirect_stdout
from dataclasses import replace
from pathlib import Path

from launcher.base.errors import Exit, Refusal, some
from launcher.checkpoints import manifest
from launcher.checkpoints.copying import copy_checkpoint
from launcher.clusters import liveness
from launcher.clusters.base import JobEvents
from launcher.commands.arguments import add_overrides, parser_for, split_folder
from launcher.commands.launch import check_plans, launch, on_rank_zero, report_results
from launcher.commands.replanning import enter_project
from launcher.config.compose import Composer
from launcher.config.overrides import key_of
from launcher.config.planning import draft_plan
from launcher.config.resolving import ResolvedJob, resolve
from launcher.config.resumption import Resumption
from launcher.records.code import changed_files, import_from, snapshot_of
from launcher.records.folder import RunFolder
from launcher.records.outputs import claim, find, is_sweep
from launcher.records.plan import Plan
from launcher.records.settings import CheckpointSettings, Settings, validated
from launcher.records.stored import load_plan

_ENTRY = "launcher.worker.evaluate:evaluate"
_KEYWORDS = ("best", "last")


def main(argv: list[str]) -> int:
    parser = parser_for("evaluate", __doc__, folder=True)
    parser.add_argument("--json", action="store_true", help="wait, and print only the metrics")
    parser.set_defaults(command="evaluate", to=None)
    args = parse_arguments(parser, argv)
    return on_rank_zero(lambda: evaluate(args))


def parse_arguments(parser: ArgumentParser, argv: list[str]) -> Namespace:
    """Add the arguments that `evaluate` and `predict` share, and parse them all."""
    add_overrides(parser)
    parser.add_argument(
        "--checkpoint",
        help="a step, best, last, or the path of a checkpoint or of a file of weights; by default, "
        "as checkpoint.export says",
    )
    parser.add_argument("--project", help="a folder whose code to use in place of the run's copy")
    args = split_folder(parser.parse_intermixed_args(argv))
    if args.checkpoint and not _is_of_run(args.checkpoint):
        args.checkpoint = str(Path(args.checkpoint).expanduser().absolute())
    return args


def _is_of_run(checkpoint: str | None) -> bool:
    """Whether it names one of a run's own, and is no path."""
    return checkpoint in _KEYWORDS or str(checkpoint).isdigit()


def evaluate(args: Namespace) -> Exit:
    """With `args.to`, the job writes its predictions to that file, and computes no metrics."""
    values = {key_of(override): override.partition("=")[2] for override in args.overrides}
    chosen = Path(values["hydra.run.dir"]).absolute() if "hydra.run.dir" in values else None
    overrides = [override for override in args.overrides if key_of(override) != "hydra.run.dir"]
    config_dir = args.config_dir and str(Path(args.config_dir).absolute())
    kind = "predictions" if args.to else "evaluations"
    with ExitStack() as stack:
        if args.json:
            stack.enter_context(redirect_stdout(sys.stderr))
        if not args.dir and values.keys() & {"recipe", "experiment"}:  # a model that had no run
            if _is_of_run(args.checkpoint):
                raise Refusal(f"--checkpoint {args.checkpoint} needs a run.\nGive its folder.")
            config = Composer(config_dir).compose(overrides)
            wanted, is_several = chosen or _next_free_folder(Path("outputs", kind)), False
            folder = stack.enter_context(claim(wanted, may_rename=not chosen))
            plans = [_draft(resolve(config, folder), folder, args.checkpoint, args)]
        else:
            source, runs = find(args.dir or _run_containing(args.checkpoint))
            if args.to and is_sweep(source):
                raise Refusal(f"{source} is a sweep.\nGive one of its jobs, such as {runs[0].path}")
            enter_project(runs[0], args.project)
            wanted, is_several = (
                chosen or _next_free_folder(source / kind),
                is_sweep(source),
            )
            folder = stack.enter_context(claim(wanted, may_rename=not chosen))
            resumption, plans = Resumption(Composer(config_dir), overrides, args.command), []
            name = values.get("cluster.after", "null")
            after = None if name == "null" else Path(name).expanduser().resolve()
            for run in [r for r in runs if after or manifest.newest_first(r.checkpoints)] or runs:
                job, own = resumption.of(run), folder / run.path.relative_to(source)
                has_weights = bool(manifest.newest_first(run.checkpoints))
                is_awaited = after and (run.path.resolve().is_relative_to(after) or not has_weights)
                if is_awaited and args.checkpoint in (None, *_KEYWORDS):  # its job chooses then
                    weights, checkpoint = str(run.path), job.config["checkpoint"]
                    checkpoint["export"] = args.checkpoint or checkpoint["export"]
                else:
                    weights = _weights(run, args.checkpoint, Settings.of(validated(job.config)))
                draft = _draft(
                    job, own, weights if is_awaited else _pinned(weights, run, own), args
                )
                plans.append(draft if args.project else _with_run_snapshot(draft, run, weights))
            if first := plans[0].snapshot:
                import_from(Path(first))
                plans = [replace(plan, forkable=plan.snapshot == first) for plan in plans]
        plans = check_plans(plans, folder)
        if not launch(plans, folder, JobEvents()):
            return Exit.OK
        status = report_results(folder)
    if args.json and status == Exit.OK:
        metrics = {plan.run.path.name: plan.run.load().evaluation for plan in plans}
        print(json.dumps(metrics if is_several else metrics[folder.name]))
    return status


def _run_containing(checkpoint: str | None) -> str | None:
    """The run that a checkpoint lies in, if it does."""
    path = Path(checkpoint) if checkpoint and not _is_of_run(checkpoint) else None
    around = [path, *path.parents[:2]] if path else []
    return next((str(folder) for folder in around if RunFolder(folder).record.is_file()), None)


def _next_free_folder(parent: Path) -> Path:
    return next(path for n in itertools.count(1) if not (path := parent / str(n)).exists())


def _weights(run: RunFolder, asked: str | None, settings: Settings) -> str:
    """The path of the weights to evaluate."""
    if asked and not _is_of_run(asked):
        return asked
    return str(manifest.named(run.path, asked or settings.checkpoint.export, settings.train))


def _pinned(weights: str, run: RunFolder, folder: Path) -> str:
    """Copy a live run's checkpoint, which the run may prune before the evaluation has read it."""
    is_its_own = Path(weights).parent == run.checkpoints
    if not (is_its_own and Path(weights).is_dir() and liveness.observe([run])[0].alive):
        return weights
    return str(copy_checkpoint(Path(weights), RunFolder(folder).pinned_checkpoints))


def _with_run_snapshot(plan: Plan, run: RunFolder, weights: str) -> Plan:
    """The plan with the code that has trained the weights, where the run has kept that."""
    path = Path(weights)
    step = manifest.step_of(path) if path in manifest.newest_first(run.checkpoints) else None
    versions = run.load().code or [{"step": 0, **v} for v in [load_plan(run.path).code] if v]
    if (snapshot := snapshot_of(run.path, versions, step)) is None:
        return plan
    notices = plan.notices
    if changed := changed_files(snapshot, Path.cwd()):
        note = (
            f"this uses the code that has trained the run, and {some(changed)} has changed since."
        )
        notices = [*notices, f"{note} For today's, add --project {Path.cwd()}"]
    return replace(plan, snapshot=str(snapshot), notices=notices)


def _draft(job: ResolvedJob, folder: Path, weights: str | None, args: Namespace) -> Plan:
    """The evaluation's plan. Without `weights`, it uses those that training would start from."""
    config, given_keys = job.config, set(map(key_of, args.overrides))
    checkpoint = config["checkpoint"]
    origin = weights or checkpoint["load"] or checkpoint["init_from"]
    checkpoint.update(load=None, new_data=False, init_from=origin)
    for key in ("strict", "strip_prefix", "add_prefix") if weights else ():
        if f"checkpoint.{key}" not in given_keys:  # it was for those that the run began from
            checkpoint[key] = getattr(CheckpointSettings, key)
    if "logger" not in given_keys:
        config["logger"], job.choices["logger"] = {"_target_": "launcher.loggers.Logger"}, "none"
    if args.json:
        config["cluster"]["wait"] = True
    return replace(draft_plan(job, folder), entry=_ENTRY, predictions=args.to)
