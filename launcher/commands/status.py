"""Show the state, progress and latest metrics of runs and sweeps."""

import json

from launcher.base.errors import Exit
from launcher.clusters import liveness
from launcher.commands.arguments import add_folders, parser_for
from launcher.records.outputs import refuse_unreadable
from launcher.records.search import readable_search
from launcher.records.study import Study
from launcher.reports import table
from launcher.reports.columns import varied_settings
from launcher.reports.display import describe_failure, headline, shown_path


def main(argv: list[str]) -> int:
    parser = parser_for("status", __doc__)
    add_folders(parser)
    parser.add_argument("--json", action="store_true", help="print a list of the runs' records")
    args = parser.parse_intermixed_args(argv)
    study = Study.named(args.dirs)
    runs, is_one = study.runs, study.is_one_run
    records = liveness.observe(runs)
    refuse_unreadable(records)
    if args.json:
        pairs = zip(runs, records, strict=True)
        print(json.dumps([{"folder": str(run.path), **each.as_json()} for run, each in pairs]))
        return Exit.OK

    rows = table.summary(study.names, varied_settings(study, records), records)
    for row, record in zip(rows, records, strict=True):
        row["step"] = f"{record.step}/{record.last_step or '?'}"
        row.update(job=record.job_id, restarts=record.restarts, note=row.pop("note"))
    print(shown_path(study.folder) + (f": {headline(records[0])}" if is_one else ""))
    print(table.as_text(rows))
    for row, record in zip(rows, records, strict=True):
        name = "" if is_one else f"job {row['run']}: "
        if record.incidents:
            print(f"\n{name}incidents\n{table.as_text(table.incident_rows(record))}")
        for line in table.health(record) if record.incidents or record.slow_ranks or is_one else ():
            print(table.printable(name + line))
    for folder in dict.fromkeys(study.launches):
        if search := readable_search(folder):
            name = "" if study.is_one_launch else f" in {shown_path(folder)}"
            state = "is running" if search.is_running(folder) else "is not running"
            count = f"{len(search.trials)} of {search.total or '?'} trials begun"
            print(f"\nthe search{name} {state}; {count}")
    if is_one and records[0].error:
        print("\n" + table.printable(describe_failure(runs[0], records[0])))
    return Exit.OK
