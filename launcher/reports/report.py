"""Write a study's report: the page, and its tables for scripts and for papers."""

from pathlib import Path

from launcher.base.files import write_text
from launcher.reports.comparison import Comparison
from launcher.reports.groups import csv_rows
from launcher.reports.page import as_html
from launcher.reports.papers import as_latex, as_markdown
from launcher.reports.table import as_csv


def write_report(
    comparison: Comparison, folder: Path, reload_seconds: float | None = None
) -> list[Path]:
    """Returns the files that it has written into `folder`, of which the first is the page."""
    rows, ranking = comparison.paper_rows(), comparison.ranking
    best = None if ranking.winner is None else (ranking.winner, str(ranking.metric))
    texts = {
        "report.html": as_html(comparison, reload_seconds),
        "summary.csv": as_csv(comparison.run_rows),
        "groups.csv": as_csv(csv_rows(comparison.groups), keeps_empty=True)
        if comparison.over
        else None,
        "table.tex": as_latex(rows, best),
        "table.md": as_markdown(rows, best),
    }
    for name, text in reversed(texts.items()):  # the page last, so that the others are as new
        if text is not None:
            write_text(folder / name, text)
        elif (folder / "report.html").exists():  # an earlier report's would now be out of date
            (folder / name).unlink(missing_ok=True)
    return [folder / name for name, text in texts.items() if text is not None]
