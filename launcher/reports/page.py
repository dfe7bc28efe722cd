"""Build report.html. The page is self-contained: `report.js` draws it from the data inside it."""

import json
import math
from base64 import b64encode
from collections.abc import Sequence
from html import escape
from importlib.resources import files
from pathlib import Path

from launcher.records import media
from launcher.records.folder import RunFolder
from launcher.records.metrics import read_rows
from launcher.records.record import Record
from launcher.records.search import is_search
from launcher.reports import table
from launcher.reports.comparison import Comparison
from launcher.reports.curves import charts_of
from launcher.reports.display import headline
from launcher.reports.effects import effect_charts

_MAX_CURVES = 200
_MAX_MEDIA = 60  # steps shown for each logged text or image, over all runs
_CONTENT_SECURITY_POLICY = (
    "default-src 'none'; img-src data: blob:; style-src 'unsafe-inline'; script-src 'unsafe-inline'"
)


def as_html(comparison: Comparison, reload_seconds: float | None) -> str:
    """With `reload_seconds`, the open page loads its file again that often."""
    from plotly.offline import get_plotlyjs

    runs, groups, labels = comparison.study.runs, comparison.groups, comparison.labels
    order, best = comparison.ranking.order, comparison.ranking.winner
    drawn = sorted({0, *order[:_MAX_CURVES]})
    rows = ([read_rows(runs[member].metrics) for member in groups[n].shown] for n in drawn)
    data = {
        "runs": [{"label": labels[n], "rank": order.index(n)} for n in drawn],
        "best": None if best is None else drawn.index(best),
        "charts": charts_of(rows, len(drawn)),
        "effects": effect_charts(comparison)
        if groups[2:] or is_search(comparison.study.folder)
        else [],
        "reload": reload_seconds,
    }
    limit = max(1, _MAX_MEDIA // len(drawn))
    figures = [
        each
        for place, n in enumerate(drawn)
        for each in _media(runs[min(groups[n].shown)], labels[n], place, limit)
    ]
    shown = "".join(figure for _, figure in sorted(figures, key=lambda each: each[0]))
    each_run = f"<details><summary>Each run</summary>{_table(comparison.run_rows)}</details>\n"
    title, assets = escape("/".join(comparison.study.folder.parts[-2:])), files(__package__)
    as_text = json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")
    return (
        '<!doctype html>\n<html lang="en"><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f'<meta http-equiv="Content-Security-Policy" content="{_CONTENT_SECURITY_POLICY}">'
        f"<title>{title}</title><style>{(assets / 'report.css').read_text('utf-8')}</style>\n"
        f"<h1>{title}</h1><p>{escape(_about(comparison, len(drawn), bool(reload_seconds)))}</p>\n"
        f"{_table_with_choices(comparison.group_rows, drawn, best)}\n"
        + each_run * bool(comparison.over)
        + f'<main id="charts"></main>\n{_incidents(comparison.run_rows, comparison.records)}'
        + f'<h2>Texts and images</h2><div class="grid">{shown}</div>\n' * bool(shown)
        + f'<script id="data" type="application/json">{as_text}</script>\n'
        f"<script>{get_plotlyjs()}</script>\n"
        f"<script>{(assets / 'report.js').read_text('utf-8')}</script></html>\n"
    )


def _about(comparison: Comparison, drawn: int, is_live: bool) -> str:
    records, over = comparison.records, " and ".join(comparison.over)
    sentences = [
        headline(records[0]) if len(records) == 1 else f"{len(records)} runs.",
        f"Values and bands are the mean ± one standard deviation over {over}." * bool(over),
        comparison.verdict(),
        f"The best {_MAX_CURVES} have curves." * (drawn < len(comparison.groups)),
        "This page updates itself." * is_live,
    ]
    return " ".join(filter(None, sentences))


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


def _table(rows: list[table.Row], marks: Sequence[str] = (), best: int | None = None) -> str:
    """`marks` has the HTML of a first cell for each row."""
    names = table.columns(rows)
    head = "<th></th>" * bool(marks) + "".join(f"<th>{escape(name)}</th>" for name in names)
    lines = [f"<thead><tr>{head}</thead>"]
    for number, row in enumerate(rows):
        lines.append(
            f'<tr class="{escape(row.get("state", ""))}{" best" * (number == best)}">'
            + (f"<td>{marks[number]}</td>" if marks else "")
            + "".join(f"<td>{escape(table.cell(row.get(name)))}</td>" for name in names)
        )
    return '<div class="table"><table>' + "\n".join(lines) + "</table></div>"


def _table_with_choices(rows: list[table.Row], drawn: list[int], best: int | None) -> str:
    box = '<label><input type="checkbox" checked aria-label="show"></label>'
    marks = [box * (number in drawn) + " ★" * (number == best) for number in range(len(rows))]
    return _table(rows, marks, best)


def _incidents(runs: list[table.Row], records: Sequence[Record]) -> str:
    """What has interrupted or slowed each run, and how much of its time went into kept steps."""
    parts = []
    for run, record in zip(runs, records, strict=True):
        if len(runs) > 1 and not (record.incidents or record.slow_ranks):
            continue
        name = f"Job {run['run']}: " * (len(runs) > 1)
        parts += [f"<p>{escape(name + line)}.</p>" for line in table.health(record)]
        if rows := table.incident_rows(record):
            parts.append(_table(rows))
    return "<h2>Incidents and time</h2>" + "\n".join(parts) + "\n" if parts else ""
