"""Train a recipe for a few steps under each strategy and precision, and compare with plain PyTorch.

Under each strategy it also checks that evaluating, resuming and the number of ranks change
nothing. Lists such as strategy=ddp,fsdp or hardware.devices=1,2 choose what is tried.
"""

import io
import json
import multiprocessing
import pickle
import time
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stderr, redirect_stdout, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from launcher.base.errors import Exit, Refusal, Unsupported, labelled, some
from launcher.base.libraries import import_torch
from launcher.clusters.base import JobEvents
from launcher.commands.arguments import add_overrides, parser_for
from launcher.commands.launch import launch
from launcher.config.compose import Composer
from launcher.config.overrides import expand, key_of
from launcher.config.resolving import ResolvedJob, resolve
from launcher.records.outputs import claim
from launcher.records.plan import Plan, Trial
from launcher.records.settings import PRECISION_ALIASES, validated
from launcher.reports import table
from launcher.reports.display import shown_path

if TYPE_CHECKING:
    from launcher.verification.checks import Finding
    from launcher.verification.judgement import DtypePair
    from launcher.verification.reference import Reference

_STEPS = 4
_MATCH = "plain PyTorch"
_LEGEND = """\
update_error and norm_error are relative L2 errors against plain PyTorch in fp32, on the undivided
batch: of the weights' total change, and of the gradient norms. plain_error is what plain PyTorch
itself loses. The verdict also covers each saved tensor by itself, and the evaluation."""


@dataclass
class _Case:
    """One strategy and precision to verify, with the findings so far by the check's name."""

    job: ResolvedJob
    plan: Plan
    precision: "DtypePair"
    settings: table.Row
    findings: dict[str, "Finding"] = field(default_factory=dict)


def main(argv: list[str]) -> int:
    parser = parser_for("verify", __doc__)
    add_overrides(parser)
    args = parser.parse_intermixed_args(argv)
    composer = Composer(args.config_dir)
    given_keys = set(map(key_of, args.overrides))
    # fp8 suits only some models, so it is tried only on request.
    precisions = [n for n in composer.options("precision") if n not in (*PRECISION_ALIASES, "fp8")]
    everything = {
        "strategy": ",".join(composer.options("strategy")),
        "precision": ",".join(precisions),
        "train.steps": _STEPS,
    }
    defaults = [f"{key}={values}" for key, values in everything.items() if key not in given_keys]
    with claim(Path("outputs/verify", time.strftime("%Y-%m-%d-%H-%M-%S")), may_rename=True) as top:
        grid = expand([*defaults, *args.overrides], composer.loader)
        jobs = [resolve(composer.compose(overrides), top) for overrides in grid]
        for job in jobs:
            job.config = validated(job.config)  # so that a typing mistake does not wait for torch
        import_torch()
        cases = list(_supported(jobs, top, must_be_installed="strategy" in given_keys))
        try:
            for group in _group_by_reference(cases):
                _check(group, _reference(group))
        except InterruptedError:
            return Exit.STOPPED
    return _report(cases, top)


def _supported(jobs: list[ResolvedJob], top: Path, must_be_installed: bool) -> Iterator[_Case]:
    from launcher.strategies.assembly import assemble
    from launcher.verification.trial import UNTUNED, plan_trial, with_sgd

    refusals = []
    varied = table.varied([job.overrides for job in jobs])
    for number, (job, values) in enumerate(zip(jobs, varied, strict=True)):
        try:
            plan = plan_trial(with_sgd(job, UNTUNED), top / str(number), Trial(dropout=False))
        except Refusal as error:
            if must_be_installed and not isinstance(error, Unsupported):
                raise
            refusals.append(error)
            continue
        precision = assemble(plan)[1].precision
        settings = {"strategy": job.choices["strategy"], "precision": job.choices["precision"]}
        yield _Case(
            job, plan, (precision.narrowest_dtype, precision.weight_dtype), settings | values
        )
    if len(refusals) == len(jobs):
        raise min(refusals, key=lambda error: isinstance(error, Unsupported))
    for cause in dict.fromkeys(str(error).partition("\n")[0] for error in refusals):
        print(f"left out: {cause}")


def _group_by_reference(cases: list[_Case]) -> list[list[_Case]]:
    groups = defaultdict(list)
    for case in cases:
        settings = case.plan.settings
        train = settings.train
        data = (train.steps, train.batch_size, train.shuffle, train.drop_last, train.ema)
        groups[
            json.dumps([settings.recipe.node, settings.seed, settings.hardware.path, data])
        ].append(case)
    return list(groups.values())


def _reference(cases: list[_Case]) -> "Reference":
    from launcher.verification.checks import layout_of, other_ranks
    from launcher.verification.reference import make_reference

    plan = cases[0].plan
    print(f"training {plan.choice('recipe')} in plain PyTorch", flush=True)
    precisions = {case.precision for case in cases}
    layouts = {layout_of(c.plan, ranks) for c in cases for ranks in (None, other_ranks(c.plan))}
    # In a process of its own, since ranks are forked from this one.
    context = multiprocessing.get_context("fork" if plan.forkable else "spawn")
    with ProcessPoolExecutor(1, context) as pool:
        pickled = pool.submit(make_reference, plan, precisions, layouts).result()
    reference: Reference = pickle.loads(pickled)
    return reference


def _check(cases: list[_Case], reference: "Reference") -> None:
    """Compare every case with plain PyTorch, and run the other checks once for each strategy."""
    import torch

    from launcher.verification.checks import FAILED, Checks, other_ranks

    def launch_quietly(plan: Plan) -> None:
        with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            launch([plan], plan.run.path, JobEvents())

    asked: dict[str, set[str]] = defaultdict(set)
    # The widest precision comes first, as it shows a difference best.
    for case in sorted(
        cases, key=lambda case: [dtype != torch.float32 for dtype in case.precision]
    ):
        checks = Checks(case.job, case.precision, reference, case.plan.run.path, launch_quietly)
        done = asked[table.label({**case.settings, "precision": ""})]
        case.findings[_MATCH] = checks.against_plain()
        if case.findings[_MATCH].word != FAILED:
            if "resuming" not in done:
                with suppress(Unsupported):  # the user's optimizer may suit another precision
                    case.findings |= checks.repeats()
            if "ranks" not in done:
                case.findings["ranks"] = checks.against_plain(other_ranks(case.plan))
        done.update(case.findings)
        words = dict.fromkeys(finding.word for finding in case.findings.values())
        print(f"{table.label(case.settings)}: {', '.join(words)}", flush=True)


def _report(cases: list[_Case], top: Path) -> Exit:
    from launcher.verification.checks import NOT_APPLICABLE, OK

    matches, others, notes = [], [], defaultdict(list)
    for case in cases:
        match, numbers = case.findings[_MATCH], {}
        if verdict := match.verdict:
            numbers = {"update_error": verdict.error.update, "norm_error": verdict.error.grad_norm}
            numbers |= {"plain_error": verdict.plain, "limit": verdict.limit}
        shown = {name: f"{number:.1e}" for name, number in numbers.items()}
        matches.append({**case.settings, **shown, "verdict": match.word})
        if answers := {name: f.word for name, f in case.findings.items() if name != _MATCH}:
            others.append({**case.settings, **answers})
        for name, finding in case.findings.items():
            if finding.note:
                where = table.label(case.settings) + f" ({name})" * (name != _MATCH)
                notes[finding.word, finding.note].append(where)
    print(f"\n{table.as_text(matches)}\n\n{_LEGEND}\n")
    if others:
        print("Do evaluating, resuming and another number of ranks change nothing?")
        print(f"{table.as_text(others)}\n")
    for (word, note), places in notes.items():
        print(
            table.printable(labelled("note" if word == OK else word, f"{some(places, 3)}\n{note}"))
            + "\n"
        )

    good = sum(case.findings[_MATCH].word == OK for case in cases)
    print(f"{good} of {len(cases)} match plain PyTorch")
    words = [finding.word for case in cases for finding in case.findings.values()]
    if bad := sum(word not in (OK, NOT_APPLICABLE) for word in words):
        kept = f"; their runs are in {shown_path(top)}" if top.exists() else ""
        print(f"{bad} of {len(words)} checks have not passed{kept}")
    return Exit.FAILED if bad else Exit.OK
