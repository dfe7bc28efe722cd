"""Continue a run in its folder, or the jobs of a sweep that have not completed."""

import os
from pathlib import Path

from launcher.base.errors import Exit, Refusal
from launcher.clusters import liveness
from launcher.commands.arguments import add_overrides, parser_for
from launcher.commands.launch import checked, conclude, launch, on_rank_zero
from launcher.config.compose import Composer
from launcher.config.overrides import key_of
from launcher.config.planning import draft_plan
from launcher.config.resumption import Resumption
from launcher.reports.display import command_for, shown_path
from launcher.runs.outputs import find
from launcher.runs.plan import Plan


def main(argv: list[str]) -> int:
    parser = parser_for("resume", __doc__, folder=True)
    add_overrides(parser)
    args = parser.parse_intermixed_args(argv)
    if args.dir and "=" in args.dir and not Path(args.dir).is_dir():
        args.dir, args.overrides = None, [args.dir, *args.overrides]
    config_dir = args.config_dir and str(Path(args.config_dir).absolute())
    return on_rank_zero(lambda: _resume(args.dir, args.overrides, config_dir))


def _resume(name: str | None, overrides: list[str], config_dir: str | None) -> Exit:
    folder, runs = find(name)
    records = liveness.observe(runs)
    longer = {"train.steps", "train.epochs"} & set(map(key_of, overrides))
    chosen = [
        (run, record)
        for run, record in zip(runs, records, strict=True)
        if not record["alive"] and (record["state"] != "completed" or longer)
    ]
    if not chosen and (alive := [record for record in records if record["alive"]]):
        raise Refusal(
            f"{shown_path(folder)} is still {alive[0]['state']}.\n"
            f"Wait for it, or stop it first: {command_for('cancel', folder)}"
        )
    if not chosen:
        print(f"{shown_path(folder)} has completed. To train further, add train.steps=N.")
        return Exit.OK

    # Relative paths, the user's modules and their conf/ are those of where the run was started.
    if Path(started_in := Plan.load(chosen[0][0].path).cwd).is_dir():
        os.chdir(started_in)
    resumption = Resumption(Composer(config_dir), overrides)
    plans = []
    for run, record in chosen:
        plan = draft_plan(resumption.of(run), run.path)
        plan.state_before, plan.restarts_before = record["state"], record["restarts"]
        plans.append(plan)
    return conclude(folder) if launch(checked(plans, folder), folder) else Exit.OK
