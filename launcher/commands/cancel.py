"""Stop a run or a sweep for good. Running jobs save first, so `resume` can still continue them."""

import time

from launcher.base.errors import Exit
from launcher.clusters import liveness
from launcher.clusters.slurm import queue
from launcher.commands.arguments import parser_for
from launcher.reports.display import command_for, shown_path
from launcher.runs.outputs import find

_PATIENCE_SECONDS = 60


def main(argv: list[str]) -> int:
    args = parser_for("cancel", __doc__, folder=True).parse_args(argv)
    folder, runs = find(args.dir)
    alive = [(r, seen) for r, seen in zip(runs, liveness.observe(runs), strict=True) if seen.alive]
    if not alive:
        print(f"nothing in {shown_path(folder)} is queued or running")
        return Exit.OK

    if submitted := [str(seen.job_id) for _, seen in alive if seen.is_submitted]:
        queue.cancel(submitted)
    # A launcher on any machine sees this in the record, and passes it on to its ranks.
    for run, seen in reversed(alive):  # the waiting jobs first, so that none starts in a freed slot
        with run.editing() as record:
            record.cancel_requested = True
            if seen.state != "running" and record.state not in ("running", "completed"):
                record.state, record.reason = "cancelled", None

    runs, deadline = [run for run, _ in alive], time.monotonic() + _PATIENCE_SECONDS
    while any(record.alive for record in liveness.observe(runs)):
        if time.monotonic() > deadline:
            print(f"still saving; follow it with: {command_for('status', folder)}")
            return Exit.OK
        time.sleep(1)
    for run in runs:
        run.end("cancelled")  # one that was killed before it could say so
    print(f"cancelled {len(runs)} run{'s' * (len(runs) > 1)} in {shown_path(folder)}")
    return Exit.OK
