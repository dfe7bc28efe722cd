"""Show the state, progress and latest metrics of a run or a sweep."""

import json

from launcher.base.errors import Exit
from launcher.clusters import liveness
from launcher.commands.arguments import parser_for
from launcher.records.outputs import find, is_sweep, refuse_unreadable
from launcher.records.search import readable_search
from launcher.reports import table
from launcher.reports.display import describe_failure, headline, shown_path


def main(argv: list[str]) -> int:
    parser = parser_for("status", __doc__, folder=True)
    parser.add_argument("--json", action="store_true", help="print a list of the runs' records")
    args = parser.parse_args(argv)
    folder, runs = find(args.dir)
    records = liveness.observe(runs)
    refuse_unreadable(records)
    if args.json:
        print(
            json.dumps(
                [{"folder": str(r.path), **x.as_json()} for r, x in zip(runs, records, strict=True)]
            )
        )
        return Exit.OK

    rows = table.summary(folder, runs, records)
    for row, record in zip(rows, records, strict=True):
        row["step"] = f"{record.step}/{record.last_step or '?'}"
        row.update(job=record.job_id, restarts=record.restarts, note=row.pop("note"))
    print(shown_path(folder) + ("" if is_sweep(folder) else f": {headline(records[0])}"))
    print(table.as_text(rows))
    for row, record in zip(rows, records, strict=True):
        name = f"job {row['run']}: " * is_sweep(folder)
        if record.incidents:
            print(f"\n{name}incidents\n{table.as_text(table.incident_rows(record))}")
        is_notable = record.incidents or record.slow_ranks or not is_sweep(folder)
        for line in table.health(record) if is_notable else ():
            print(table.printable(name + line))
    if search := readable_search(folder):
        state = "is running" if search.is_running(folder) else "is not running"
        print(f"\nthe search {state}; {len(search.trials)} of {search.total or '?'} trials begun")
    if not is_sweep(folder) and records[0].error:
        print("\n" + table.printable(describe_failure(runs[0], records[0])))
    return Exit.OK
