"""Write report.html and summary.csv for a run or a sweep. The page is self-contained."""

import json
import math
from base64 import b64encode
from collections.abc import Sequence
from html import escape
from importlib.resources import files
from pathlib import Path

from launcher.base.files import write_text
from launcher.records import media
from launcher.records.folder import RunFolder
from launcher.records.metrics import read_rows
from launcher.records.record import Record
from launcher.reports import table
from launcher.reports.curves import charts_of
from launcher.reports.display import headline

_MAX_RUNS = 200  # that get curves
_MAX_MEDIA = 60  # steps shown for each logged text or image, over all runs
_CONTENT_SECURITY_POLICY = (
    "default-src 'none'; img-src data: blob:; style-src 'unsafe-inline'; script-src 'unsafe-inline'"
)


def write_report(folder: Path, runs: list[RunFolder], records: Sequence[Record]) -> Path:
    from plotly.offline import get_plotlyjs

    rows = table.summary(folder, runs, records)
    write_text(folder / "summary.csv", table.as_csv(rows))

    labels = [
        table.label(values) or row["run"]
        for values, row in zip(table.varied([r.overrides for r in records]), rows, strict=True)
    ]
    judged_by, ranking = _ranking(records)
    best = ranking[0] if judged_by and len(runs) > 1 else None
    drawn = sorted({0, *ranking[:_MAX_RUNS]})
    data = {
        "runs": [{"label": labels[n], "rank": ranking.index(n)} for n in drawn],
        "best": None if best is None else drawn.index(best),
        "charts": charts_of((read_rows(runs[n].metrics) for n in drawn), len(drawn)),
    }
    about = headline(records[0]) if len(runs) == 1 else f"{len(runs)} runs."
    about += f" ★ The best by {judged_by} is {labels[best]}." if best is not None else ""
    about += f" The best {_MAX_RUNS} have curves." * (len(drawn) < len(runs))
    limit = max(1, _MAX_MEDIA // len(drawn))
    figures = [each for p, n in enumerate(drawn) for each in _media(runs[n], labels[n], p, limit)]
    shown = "".join(figure for _, figure in sorted(figures, key=lambda each: each[0]))
    title, assets = escape("/".join(folder.parts[-2:])), files(__package__)
    as_text = json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")
    write_text(
        page := folder / "report.html",
        '<!doctype html>\n<html lang="en"><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f'<meta http-equiv="Content-Security-Policy" content="{_CONTENT_SECURITY_POLICY}">'
        f"<title>{title}</title><style>{(assets / 'report.css').read_text('utf-8')}</style>\n"
        f"<h1>{title}</h1><p>{escape(about)}</p>\n{_table(rows, drawn, best)}\n"
        f'<main id="charts"></main>\n{_incidents(rows, records)}'
        + f'<h2>Texts and images</h2><div class="grid">{shown}</div>\n'
        * bool(shown)
        + f'<script id="data" type="application/json">{as_text}</script>\n'
        f"<script>{get_plotlyjs()}</script>\n"
        f"<script>{(assets / 'report.js').read_text('utf-8')}</script></html>\n",
    )
    return page


def _ranking(records: Sequence[Record]) -> tuple[str | None, list[int]]:
    """Return the metric that ranks the runs, and the runs' indices from best to worst.

    The value is that of the exported weights. Runs that have not completed come after the others.
    """
    monitor, mode = next(((r.monitor, r.monitor_mode) for r in records if r.started), ("", "min"))
    results = [record.metrics | record.results for record in records]
    for name, sign in ((monitor, 1 if mode == "min" else -1), ("loss", 1)):
        values = [result.get(name) for result in results]
        if any(value is not None for value in values):
            costs = [
                (
                    value is None,
                    record.state != "completed",
                    math.inf if value is None else sign * value,
                )
                for record, value in zip(records, values, strict=True)
            ]
            return name, sorted(range(len(records)), key=costs.__getitem__)
    return None, list(range(len(records)))


def _media(run: RunFolder, label: str, index: int, limit: int) -> list[tuple[str, str]]:
    """Return each logged text's and image's name and HTML figure, at evenly spaced steps."""
    figures = []
    for name, paths in media.logged_in(run.path).items():
        steps = sorted(paths, reverse=True)[:: math.ceil(len(paths) / limit)][::-1]
        frames = "".join(
            f'<div data-step="{step}"{" hidden" * (step != steps[-1])}>'
            f"{_media_html(paths[step], name)}</div>"
            for step in steps
        )
        last = len(steps) - 1
        slider = f'<input type="range" max="{last}" value="{last}" aria-label="step">' * bool(last)
        figure = (
            f'<figure data-run="{index}"><figcaption>{escape(name)} <small>{escape(label)}, step '
            f"<output>{steps[-1]}</output></small></figcaption>{slider}{frames}</figure>"
        )
        figures.append((name, figure))
    return figures


def _media_html(path: Path, name: str) -> str:
    if path.suffix != ".png":
        return f"<pre>{escape(path.read_text('utf-8', 'replace'))}</pre>"
    source = f"data:image/png;base64,{b64encode(path.read_bytes()).decode()}"
    return f'<img src="{source}" alt="{escape(name)}">'


def _table(rows: list[table.Row], drawn: list[int], best: int | None) -> str:
    names, places = table.columns(rows), {number: index for index, number in enumerate(drawn)}
    lines = ["<thead><tr><th></th>" + "".join(f"<th>{escape(n)}</th>" for n in names) + "</thead>"]
    for number, row in enumerate(rows):
        box = f'<input type="checkbox" value="{places.get(number)}" checked aria-label="show">'
        lines.append(
            f'<tr class="{escape(row["state"])}{" best" * (number == best)}">'
            f"<td><label>{box * (number in places)}</label>{' ★' * (number == best)}</td>"
            + "".join(f"<td>{escape(table.cell(row.get(name)))}</td>" for name in names)
        )
    return '<div class="table"><table>' + "\n".join(lines) + "</table></div>"


def _incidents(runs: list[table.Row], records: Sequence[Record]) -> str:
    """What has interrupted or slowed each run, and how much of its time went into kept steps."""
    parts = []
    for run, record in zip(runs, records, strict=True):
        if len(runs) > 1 and not (record.incidents or record.slow_ranks):
            continue
        name = f"Job {run['run']}: " * (len(runs) > 1)
        parts += [f"<p>{escape(name + line)}.</p>" for line in table.health(record)]
        if rows := table.incident_rows(record):
            names = table.columns(rows)
            head = "".join(f"<th>{name}</th>" for name in names)
            cells = ("".join(f"<td>{escape(table.cell(r[n]))}</td>" for n in names) for r in rows)
            body = "".join(f"<tr>{each}" for each in cells)
            parts.append(f'<div class="table"><table><thead><tr>{head}</thead>{body}</table></div>')
    return "<h2>Incidents and time</h2>" + "\n".join(parts) + "\n" if parts else ""
