"""Write report.html and summary.csv for a run or a sweep."""

from launcher.clusters import liveness
from launcher.commands.arguments import parser_for
from launcher.errors import Exit
from launcher.runs.display import shown_path
from launcher.runs.outputs import find
from launcher.runs.report import write_report


def main(argv: list[str]) -> int:
    args = parser_for("report", __doc__, folder=True).parse_args(argv)
    folder, runs = find(args.dir)
    page = write_report(folder, runs, liveness.observe(runs))
    print(f"wrote {shown_path(page)} and summary.csv beside it")
    return Exit.OK
