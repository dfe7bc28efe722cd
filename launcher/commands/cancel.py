"""Stop a run, a sweep or a search. Running jobs save first, so `resume` can continue them."""

import time
from contextlib import suppress
from pathlib import Path

from launcher.base.errors import Exit
from launcher.clusters import liveness
from launcher.clusters.slurm import queue
from launcher.commands.arguments import parser_for
from launcher.records.folder import RunFolder
from launcher.records.outputs import find
from launcher.records.reading import DamagedFile
from launcher.records.record import Observed
from launcher.records.search import cancel_mark, is_search, readable_search
from launcher.reports.display import command_for, shown_path

_TIMEOUT_SECONDS = 60


def main(argv: list[str]) -> int:
    args = parser_for("cancel", __doc__, folder=True).parse_args(argv)
    folder, runs = find(args.dir)
    search = readable_search(folder)
    was_running = bool(search and search.is_running(folder))
    if is_search(folder):  # `resume` removes this marker file
        cancel_mark(folder).touch()
    cancelled: dict[Path, RunFolder] = {}
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    while True:
        is_running = search and search.is_running(folder)
        runs = find(str(folder))[1] if was_running else runs  # it may just have begun more trials
        records = liveness.observe(runs)
        alive = [(run, seen) for run, seen in zip(runs, records, strict=True) if seen.alive]
        if not (alive or is_running):
            break
        _ask_to_end([(run, seen) for run, seen in alive if run.path not in cancelled])
        cancelled |= {run.path: run for run, _ in alive}
        if time.monotonic() > deadline:
            print(f"still saving; follow it with: {command_for('status', folder)}")
            return Exit.OK
        time.sleep(1)

    for run in cancelled.values():
        run.end("cancelled")  # in case it was killed before it recorded that
    if cancelled or was_running:
        count = f"{len(cancelled)} run{'s' * (len(cancelled) != 1)}"
        print(f"cancelled {'the search and ' * was_running}{count} in {shown_path(folder)}")
    else:
        copied = f": it is a copy of {runs[0].original()}" if runs[0].original() else ""
        print(f"nothing in {shown_path(folder)} is queued or running{copied}")
    return Exit.OK


def _ask_to_end(alive: list[tuple[RunFolder, Observed]]) -> None:
    ending = {run.path.resolve() for run, _ in alive}
    unneeded = (seen for run, seen in alive if not _is_pack_needed(run, seen, ending))
    for cluster, ids in liveness.job_ids(unneeded).items():
        queue.cancel(sorted(set(ids)), cluster)
    # A launcher on any machine sees this in the record, and passes it on to its ranks.
    for run, seen in reversed(alive):  # the waiting jobs first, so that none starts in a freed slot
        with run.editing() as record:
            record.cancel_requested = True
            if seen.state != "running" and not (record.state == "running" or record.is_finished):
                record.state, record.reason = "cancelled", None
            if record.pack and seen.state == "queued" and not record.is_finished:
                record.state, record.submission = "cancelled", None  # its pack goes on without it


def _is_pack_needed(run: RunFolder, record: Observed, ending: set[Path]) -> bool:
    """Whether the run's SLURM job has another run, which is to go on."""
    for path in {(run.path / name).resolve() for name in record.pack} - ending:
        with suppress(DamagedFile):
            other = RunFolder(path).load()
            if other.submission == record.submission and not other.is_finished:
                return True
    return False
