"""Write report.html and summary.csv for a run or a sweep."""

from launcher.base.errors import Exit
from launcher.clusters import liveness
from launcher.commands.arguments import parser_for
from launcher.records.outputs import find, refuse_unreadable
from launcher.reports.display import shown_path
from launcher.reports.report import write_report


def main(argv: list[str]) -> int:
    args = parser_for("report", __doc__, folder=True).parse_args(argv)
    folder, runs = find(args.dir)
    records = liveness.observe(runs)
    refuse_unreadable(records)
    page = write_report(folder, runs, records)
    print(f"wrote {shown_path(page)} and summary.csv beside it")
    return Exit.OK
