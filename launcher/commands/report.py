"""Write report.html and its tables for runs and sweeps, once or until they have ended."""

import time
from contextlib import suppress
from pathlib import Path

from launcher.base.errors import Exit, Refusal
from launcher.clusters import liveness
from launcher.commands.arguments import add_folders, parser_for
from launcher.records.outputs import refuse_unreadable
from launcher.records.record import Observed
from launcher.records.search import readable_search
from launcher.records.study import Study
from launcher.reports import table
from launcher.reports.comparison import Comparison
from launcher.reports.display import shown_path
from launcher.reports.report import write_report

_MIN_PAUSE, _MAX_PAUSE = 2.0, 30.0  # seconds; each look asks SLURM, which a whole site shares
_PAUSE_PER_SECOND_OF_WORK = 10


def main(argv: list[str]) -> int:
    parser = parser_for("report", __doc__)
    add_folders(parser)
    parser.add_argument("--over", help="the keys to average over, as in seed; or none")
    parser.add_argument("--to", type=Path, help="where to write; by default, the runs' folder")
    parser.add_argument("--watch", action="store_true", help="keep it current until the runs end")
    args = parser.parse_intermixed_args(argv)
    over = None if args.over is None else [k for k in args.over.split(",") if k not in ("", "none")]
    study = Study.named(args.dirs)
    folder = args.to.expanduser().absolute() if args.to else study.folder
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    if folder == folder.parent or not folder.is_dir():
        raise Refusal(f"the report cannot go into {folder}.\nChoose a folder with --to DIR.")
    names = args.dirs or [str(study.folder)]  # the latest may be another by the next look
    if args.watch:
        with suppress(KeyboardInterrupt):  # the last report is one that no longer reloads itself
            _watch(names, over, folder)
        study = Study.named(names)
    comparison = Comparison(study, _observed(study), over)
    page, *tables = write_report(comparison, folder)
    if comparison.over:
        print(table.as_text(comparison.group_rows) + "\n")
    if verdict := comparison.verdict():
        print(table.printable(verdict))
    print(f"wrote {shown_path(page)} and beside it {', '.join(path.name for path in tables)}")
    return Exit.OK


def _observed(study: Study) -> list[Observed]:
    refuse_unreadable(records := liveness.observe(study.runs))
    return records


def _watch(names: list[str], over: list[str] | None, folder: Path) -> None:
    """Write the report whenever a record has changed, for as long as anything is running."""
    began, written, work = time.monotonic(), None, 0.0
    while True:
        records = _observed(study := Study.named(names))
        if not (any(record.alive for record in records) or _has_running_search(study)):
            return
        pause = min(_MAX_PAUSE, _MIN_PAUSE + (time.monotonic() - began) / 60)
        pause = max(pause, _PAUSE_PER_SECOND_OF_WORK * work)
        if records != written:
            before = time.process_time()
            page, *_ = write_report(
                Comparison(study, records, over), folder, reload_seconds=2 * pause
            )
            if written is None:
                print(f"keeping {shown_path(page)} current until the runs end", flush=True)
            written, work = records, time.process_time() - before
        time.sleep(pause)


def _has_running_search(study: Study) -> bool:
    searches = ((readable_search(folder), folder) for folder in set(study.launches))
    return any(search and search.is_running(folder) for search, folder in searches)
