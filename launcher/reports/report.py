"""report.html and summary.csv."""

from base64 import b64encode
from collections import defaultdict
from collections.abc import Sequence
from html import escape
from pathlib import Path

from launcher.base.files import write_text
from launcher.reports import table
from launcher.reports.charts import CHART_STYLE, Series, line_chart, stroke, thin
from launcher.reports.display import headline
from launcher.runs import media
from launcher.runs.folder import RunFolder
from launcher.runs.metrics import read_rows
from launcher.runs.record import Record

_MOST_CURVES = 21  # as many as there are colours and dashes to tell apart
_MOST_POINTS = 500
_TITLES = {
    "loss": "Training loss",
    "eval_loss": "Evaluation loss",
    "grad_norm": "Gradient norm, before clipping",
    "loss_scale": "Loss scale; a cross is a skipped step",
    "samples_per_s": "Speed, samples per second",
    "lr": "Learning rate",
}
_LOGARITHMIC = ("grad_norm", "loss_scale")
_STYLE = """
:root { color-scheme: light dark; }
body { font: 15px/1.45 system-ui, sans-serif; max-width: 1180px; margin: 2em auto; padding: 0 1em; }
h1 { font-size: 1.3em; margin-bottom: .2em; overflow-wrap: anywhere; }
.table { overflow-x: auto; }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; }
th, td { padding: .3em .8em; text-align: left; border-bottom: 1px solid #8884; }
.failed { color: #d03030; }
.legend { list-style: none; padding: 0; display: flex; flex-wrap: wrap; gap: .2em 1.5em; }
.charts { display: grid; gap: 1.5em; }
.charts { grid-template-columns: repeat(auto-fill, minmax(min(440px, 100%), 1fr)); }
figure { margin: 0; }
img { width: 100%; image-rendering: pixelated; }
pre { white-space: pre-wrap; max-height: 24em; overflow: auto; }
figcaption { font-weight: 600; }
"""


def write_report(folder: Path, runs: list[RunFolder], records: Sequence[Record]) -> Path:
    rows = table.summary(folder, runs, records)
    write_text(folder / "summary.csv", table.as_csv(rows))

    labels = [
        table.label(values) or row["run"]
        for values, row in zip(table.varied([r.overrides for r in records]), rows, strict=True)
    ]
    drawn = sorted(sorted(range(len(runs)), key=lambda n: _rank(records[n]))[:_MOST_CURVES])
    curves: dict[str, list[Series]] = {name: [] for name in _TITLES}
    for number, position in enumerate(drawn):
        for name, series in _read(runs[position], number, labels[position]).items():
            curves.setdefault(name, []).append(series)
    legend = "".join(
        f'<li><svg width="28" height="10"><path d="M0 5H28" {stroke(number)}/></svg> '
        f"{escape(labels[position])}</li>"
        for number, position in enumerate(drawn)
    )
    charts = (
        line_chart(_TITLES.get(n, n), lines, n in _LOGARITHMIC) for n, lines in curves.items()
    )
    choice = f"<p>Curves of the {len(drawn)} runs with the lowest loss.</p>" * (
        len(drawn) < len(runs)
    )
    title = escape("/".join(folder.parts[-2:]))
    about = headline(records[0]) if len(runs) == 1 else f"{len(runs)} runs"
    page = folder / "report.html"
    write_text(
        page,
        '<!doctype html>\n<html lang="en"><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>{title}</title><style>{_STYLE}{CHART_STYLE}</style>\n"
        f"<h1>{title}</h1><p>{escape(about)}</p>\n{_table(rows)}\n{choice}"
        f'<ul class="legend">{legend}</ul>\n<div class="charts">{"".join(charts)}</div>\n'
        f'<div class="charts">{"".join(_media(runs[n], labels[n]) for n in drawn)}</div></html>\n',
    )
    return page


def _media(run: RunFolder, label: str) -> str:
    """The latest of each text and image that the recipe has logged."""
    figures = []
    for name, files in media.logged_in(run.path).items():
        path = files[step := max(files)]
        if path.suffix == ".png":
            source = f"data:image/png;base64,{b64encode(path.read_bytes()).decode()}"
            shown = f'<img src="{source}" alt="{escape(name)}">'
        else:
            shown = f"<pre>{escape(path.read_text('utf-8', 'replace'))}</pre>"
        caption = escape(f"{name}, step {step}: {label}")
        figures.append(f"<figure><figcaption>{caption}</figcaption>{shown}</figure>")
    return "".join(figures)


def _rank(record: Record) -> float:
    loss = record.metrics.get("eval_loss", record.metrics.get("loss"))
    return float("inf") if loss is None else float(loss)


def _read(run: RunFolder, number: int, label: str) -> dict[str, Series]:
    lines: dict[str, Series] = defaultdict(lambda: Series(number, label))
    for row in read_rows(run.metrics):
        for name, value in row.items():
            if value is not None and (
                name in _TITLES or name.startswith("eval_") or name.endswith("_loss")
            ):
                lines[name].points.append((row["step"], value))
        if row.get("skipped"):
            lines["loss_scale"].marks.append((row["step"], row["loss_scale"]))
    for series in lines.values():
        series.points = thin(series.points, _MOST_POINTS)
        series.marks = thin(series.marks, _MOST_POINTS)
    return lines


def _table(rows: list[table.Row]) -> str:
    names = table.columns(rows)
    head = "".join(f"<th>{escape(name)}</th>" for name in names)
    body = "\n".join(
        f'<tr class="{escape(row["state"])}">'
        + "".join(f"<td>{escape(table.cell(row.get(name)))}</td>" for name in names)
        + "</tr>"
        for row in rows
    )
    return f'<div class="table"><table><tr>{head}</tr>\n{body}</table></div>'
