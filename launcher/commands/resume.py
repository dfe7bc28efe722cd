"""Continue a run in its folder, or the jobs of a sweep that have not completed."""

import os
from dataclasses import replace
from pathlib import Path

from launcher.base.errors import Exit, Refusal
from launcher.clusters import liveness
from launcher.commands.arguments import add_overrides, parser_for
from launcher.commands.callbacks import Callbacks
from launcher.commands.launch import checked, conclude, launch, on_rank_zero
from launcher.config.compose import Composer
from launcher.config.overrides import key_of
from launcher.config.planning import draft_plan
from launcher.config.resumption import Resumption
from launcher.reports.display import command_for, shown_path
from launcher.runs.entering import job_config
from launcher.runs.outputs import find, is_sweep
from launcher.runs.plan import Resumed
from launcher.runs.stored import load_plan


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
        if not record.alive and (record.state != "completed" or longer)
    ]
    if not chosen and (alive := [record for record in records if record.alive]):
        raise Refusal(
            f"{shown_path(folder)} is still {alive[0].state}.\n"
            f"Wait for it, or stop it first: {command_for('cancel', folder)}"
        )
    if not chosen:
        print(f"{shown_path(folder)} has completed. To train further, add train.steps=N.")
        return Exit.OK

    # Relative paths, the user's modules and their conf/ are those of where the run was started.
    if Path(started_in := load_plan(chosen[0][0].path).cwd).is_dir():
        os.chdir(started_in)
    resumption = Resumption(Composer(config_dir), overrides)
    drafts = [
        replace(
            draft_plan(resumption.of(run), run.path), resumed=Resumed(record.state, record.restarts)
        )
        for run, record in chosen
    ]
    plans = checked(drafts, folder)
    callbacks = Callbacks(job_config(plans[0]))
    with callbacks.around(multirun=is_sweep(folder)):
        return conclude(folder) if launch(plans, folder, callbacks) else Exit.OK
