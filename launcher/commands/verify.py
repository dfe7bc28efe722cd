"""Train a recipe for a few steps under each strategy and precision, and compare with plain PyTorch.

Lists such as strategy=ddp,fsdp or hardware.devices=1,2 choose what is tried.
"""

import io
import json
import multiprocessing
import pickle
import shutil
import time
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from launcher.base.errors import Exit, Refusal, Unsupported
from launcher.base.libraries import import_torch
from launcher.clusters.base import JobEvents
from launcher.commands.arguments import add_overrides, parser_for
from launcher.commands.launch import launch
from launcher.config.compose import Composer
from launcher.config.overrides import expand, key_of
from launcher.config.planning import PRECISION_ALIASES
from launcher.config.resolving import Composed, resolve
from launcher.reports import table
from launcher.reports.display import shown_path
from launcher.runs.outputs import claim
from launcher.runs.plan import Plan
from launcher.runs.settings import validated

if TYPE_CHECKING:
    from launcher.verification.judgement import Baseline, Pair

_STEPS = 4
_LEGEND = """\
update_error and norm_error are relative L2 errors against plain PyTorch in fp32: of the weights'
total change, and of the gradient norms. plain_error is what plain PyTorch itself loses."""


@dataclass
class _Trial:
    job: Composed
    plan: Plan
    precision: "Pair"
    row: table.Row


def main(argv: list[str]) -> int:
    parser = parser_for("verify", __doc__)
    add_overrides(parser)
    args = parser.parse_intermixed_args(argv)
    composer = Composer(args.config_dir)
    named = set(map(key_of, args.overrides))
    everything = {
        "strategy": ",".join(composer.options("strategy")),
        "precision": ",".join(
            p for p in composer.options("precision") if p not in PRECISION_ALIASES
        ),
        "train.steps": _STEPS,
    }
    defaults = [f"{key}={values}" for key, values in everything.items() if key not in named]
    with claim(Path("outputs/verify", time.strftime("%Y-%m-%d-%H-%M-%S")), may_rename=True) as top:
        grid = expand([*defaults, *args.overrides], composer.loader)
        jobs = [resolve(composer.compose(overrides), top) for overrides in grid]
        for job in jobs:
            validated(job.config)  # so that a typing mistake does not wait for torch
        import_torch()
        rows = [
            {"strategy": job.choices["strategy"], "precision": job.choices["precision"], **values}
            for job, values in zip(jobs, table.varied([job.overrides for job in jobs]), strict=True)
        ]
        trials = list(_supported(jobs, rows, top, must_be_installed="strategy" in named))
        try:
            _run(trials)
        except InterruptedError:
            return Exit.STOPPED
    rows = [trial.row for trial in trials]
    print(f"\n{table.as_text(rows)}\n\n{_LEGEND}")
    if misses := sum(row["verdict"] in ("MISS", "FAILED") for row in rows):
        print(f"{misses} of {len(trials)} do not match; those runs are in {shown_path(top)}")
        return Exit.FAILED
    print(f"{sum(row['verdict'] == 'ok' for row in rows)} of {len(rows)} match plain PyTorch")
    return Exit.OK


def _supported(
    jobs: list[Composed], rows: list[table.Row], top: Path, must_be_installed: bool
) -> Iterator[_Trial]:
    from launcher.strategies.assembly import assemble
    from launcher.verification.trial import UNTUNED, plan_trial

    refusals = []
    for number, (job, row) in enumerate(zip(jobs, rows, strict=True)):
        try:
            plan = plan_trial(job, top / str(number), UNTUNED)
        except Refusal as error:
            if must_be_installed and not isinstance(error, Unsupported):
                raise
            refusals.append(error)
            continue
        precision = assemble(plan)[1].precision
        yield _Trial(job, plan, (precision.compute_dtype, precision.weight_dtype), row)
    if len(refusals) == len(jobs):
        raise min(refusals, key=lambda error: isinstance(error, Unsupported))
    for cause in dict.fromkeys(str(error).partition("\n")[0] for error in refusals):
        print(f"left out: {cause}")


def _run(trials: list[_Trial]) -> None:
    from launcher.verification.plain import baseline

    alike = defaultdict(list)
    for trial in trials:
        shared = [trial.plan.config[key] for key in ("recipe", "train", "hardware", "seed")]
        alike[json.dumps(shared)].append(trial)
    for group in alike.values():
        plan = group[0].plan
        print(f"training {plan.choice('recipe')} in plain PyTorch", flush=True)
        # In a process of its own, since ranks are forked from this one.
        context = multiprocessing.get_context("fork" if plan.forkable else "spawn")
        with ProcessPoolExecutor(1, context) as pool:
            precisions = {trial.precision for trial in group}
            expected = pickle.loads(pool.submit(baseline, plan, precisions).result())
        for trial in group:
            label = table.label(trial.row)
            trial.row.update(_try(trial, expected))
            print(f"{label}: {trial.row['verdict']}", flush=True)


def _try(trial: _Trial, expected: "Baseline") -> table.Row:
    from launcher.verification.trial import plan_trial, read_trace

    folder = trial.plan.run.path
    try:
        plan = plan_trial(trial.job, folder, expected.tuning)
    except Unsupported as error:  # a DeepSpeed file that fixes the clipping or the loss scale
        return {"verdict": "not run", "note": " ".join(str(error).splitlines()[:2])}
    with redirect_stdout(io.StringIO()):
        launch([plan], folder, JobEvents())
    record = plan.run.load()
    if record.state == "stopped":
        raise InterruptedError
    if record.state != "completed":
        return {"verdict": "FAILED", "note": table.note(record)}
    word, errors, plain, limit = expected.judge(read_trace(plan), trial.precision)
    if word != "MISS":
        shutil.rmtree(folder)
    names = ("update_error", "norm_error", "plain_error", "limit")
    numbers = zip(names, (*errors, plain, limit), strict=True)
    return {**{name: f"{number:.1e}" for name, number in numbers}, "verdict": word}
