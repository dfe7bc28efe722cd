"""Tell a run's parameters, peak memory per rank and FLOPs per step, and whether it will fit.

It needs no GPU, and does not allocate the model.
"""

import json
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import redirect_stdout
from dataclasses import asdict, replace
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING

from launcher.base.errors import Exit, Refusal, labelled
from launcher.base.libraries import import_torch
from launcher.commands.arguments import add_overrides, parser_for
from launcher.config.compose import Composer
from launcher.config.overrides import key_of
from launcher.config.planning import unchecked_plan
from launcher.config.resolving import resolve
from launcher.records.entering import set_hydra_config
from launcher.records.plan import Plan
from launcher.reports import table

if TYPE_CHECKING:
    from launcher.estimation.advice import Suggestion
    from launcher.estimation.estimate import Estimate

_MAX_SUGGESTIONS = 2


def main(argv: list[str]) -> int:
    parser = parser_for("estimate", __doc__)
    add_overrides(parser)
    parser.add_argument("--memory", help="that of one device, such as 80GB or 24GiB")
    parser.add_argument("--json", action="store_true", help="print the figures as JSON")
    args = parser.parse_intermixed_args(argv)
    memory = None if args.memory is None else _bytes(args.memory)
    composer = Composer(args.config_dir)

    # What the recipe prints must not get into the result.
    say = partial(print, file=sys.stdout, flush=True)
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(sys.stderr):

        def plan_with(more: list[str]) -> Plan:
            given = args.overrides
            if "strategy" in map(key_of, more):  # the options of one strategy are not another's
                given = [each for each in given if not key_of(each).startswith("strategy.")]
            return _plan(composer, [*given, *more], Path(folder))

        plan = plan_with([])
        estimate, ways = _estimate(plan, plan_with, memory)
        if args.json:
            fits = None if memory is None else estimate.fits(memory)
            others = [{"overrides": more, "peak_memory": e.peak_memory} for more, e in ways]
            say(json.dumps({**asdict(estimate), "fits": fits, "would_fit": others}))
            return Exit.OK
        for line in chain(_figures(plan, estimate), _verdict(estimate, memory, ways)):
            say(line)
    return Exit.OK


def _bytes(text: str) -> int:
    from pydantic import ByteSize, TypeAdapter, ValidationError

    try:
        size = int(TypeAdapter(ByteSize).validate_python(text))
    except ValidationError:
        size = 0
    if size < 1e6:
        raise Refusal(f"--memory {text} is not a device's memory.\nGive it a unit, as in 80GB.")
    return size


def _plan(composer: Composer, overrides: list[str], folder: Path) -> Plan:
    """A plan for the hardware that the job would get, which need not be here."""
    plan = unchecked_plan(resolve(composer.compose(overrides), folder), folder)
    set_hydra_config(plan)
    import_torch()
    from launcher.config.plugin_checks import check_recipe
    from launcher.hardware import Auto

    check_recipe(plan)
    if plan.settings.hardware.locate() is not Auto:
        return plan
    is_here = plan.choices["cluster"] == "local" and plan.nodes == 1
    option = Auto.detect() if is_here else "cuda"
    plan = plan.with_values({"hardware._target_": f"launcher.hardware.{option.upper()}"})
    return replace(plan, choices={**plan.choices, "hardware": option})


def _estimate(
    plan: Plan, plan_with: Callable[[list[str]], Plan], memory: int | None
) -> "tuple[Estimate, Iterable[Suggestion]]":
    """The estimate, and settings that would fit. Those come lazily: each takes several traces."""
    from launcher.estimation.advice import largest_that_fits, suggestions
    from launcher.estimation.estimate import Estimator

    estimator = Estimator(plan)
    if memory is None:
        return estimator(plan), []
    if plan.train.finds_micro_batch:
        way = largest_that_fits(estimator, plan_with, [], memory)
        estimate = way.estimate if way else estimator(plan_with(["train.micro_batch_size=1"]))
    else:
        estimate = estimator(plan)
    if estimate.fits(memory) is not False:
        return estimate, []
    return estimate, islice(suggestions(estimator, plan_with, memory), _MAX_SUGGESTIONS)


def _figures(plan: Plan, estimate: "Estimate") -> Iterator[str]:
    def source(figure: str) -> str:
        return "formula" if figure in estimate.from_formula else "traced"

    choices = " ".join(map(plan.choice, ("recipe", "strategy", "precision", "hardware")))
    yield f"{choices}, {plan.world_size} rank{'s' * (plan.world_size > 1)}"
    yield f"{estimate.parameters:,} parameters, of which {estimate.trainable_parameters:,} train"
    yield f"{estimate.flops_per_step:.3g} FLOPs per step ({source('flops_per_step')})\n"
    rows: list[table.Row] = [
        {
            "part": part,
            "at most": _format_bytes(most),
            "at the peak": _format_bytes(estimate.at_peak[part]),
            "from": "this process" if part == "process" else source(part),
        }
        for part, most in estimate.memory.items()
    ]
    yield table.as_text(rows)
    size = estimate.micro_batch_size
    peak = _format_bytes(estimate.peak_memory)
    yield f"\npeak memory: {peak} per rank, with micro-batches of {size}"
    for note in estimate.notes:
        yield labelled("note", note)


def _verdict(
    estimate: "Estimate", memory: int | None, ways: "Iterable[Suggestion]"
) -> Iterator[str]:
    if memory is None:
        return
    fits = estimate.fits(memory)
    word = {True: "fits", False: "does not fit", None: "cannot tell without the activations"}[fits]
    more = ", with the GPU's own needs" * (estimate.needed_memory > estimate.peak_memory)
    needed = _format_bytes(estimate.needed_memory)
    yield f"{word}: it takes about {needed} of {_format_bytes(memory)}{more}"
    if fits is False:
        yield "trying other settings"
        way = None
        for way in ways:
            needed = _format_bytes(way.estimate.needed_memory)
            yield f"would fit, in {needed}: {' '.join(way.overrides)}"
        if way is None:
            yield "no micro-batch fits, even with fsdp, activation checkpointing and more ranks."


def _format_bytes(size: int) -> str:
    return f"{size / 1e9:,.2f} GB" if size >= 1e9 else f"{size / 1e6:,.1f} MB"
