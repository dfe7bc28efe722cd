import csv
import html
import io
import json
import math
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from launcher.reports import table
from launcher.reports.curves import DISTANCE, TRAINING, thin

LINE = ["recipe=line", "train.steps=4", "hydra.sweep.dir=sweep"]


def drawn(folder):
    page = (folder / "report.html").read_text()
    return json.loads(re.search(r'<script id="data"[^>]*>(.*?)</script>', page)[1])


def chart(data, section, name):
    return next(c for c in data["charts"] if (c["section"], c["name"]) == (section, name))


def test_users_text_is_escaped_in_html_and_csv(cli):
    texts = ["<script>alert(1)</script>", "=cmd|calc"]
    values = ",".join(f"'{text}'" for text in texts)
    cli("-m", *LINE, "recipe=eventful", f"+recipe.event={values}").expect(0)
    page = (cli.folder / "sweep/report.html").read_text()
    assert html.escape(texts[0]) in page and texts[0] not in page
    assert texts[0] in drawn(cli.folder / "sweep")["runs"][0]["label"]
    assert ",'=cmd|calc," in (cli.folder / "sweep/summary.csv").read_text()


@given(st.text("=+-@ \t\r\n,\"'1e.A(", min_size=1, max_size=5))
def test_csv_cell_is_never_a_spreadsheet_formula(text):
    _, (cell,) = csv.reader(io.StringIO(table.as_csv([{"note": text}]), newline=""))
    assert cell in (text, f"'{text}")
    assert not cell.lstrip().startswith(tuple("=+-@")) or math.isfinite(float(cell))


def test_skipped_steps_are_marked_in_a_runs_report(cli):
    run = cli.train(
        "run", *LINE[:2], "train.steps=30", "precision=16", "precision.initial_scale=1e7"
    )
    cli("report", "run").expect(0)
    (crosses,) = chart(drawn(run.path), TRAINING, "loss_scale")["crosses"]
    assert len(crosses["x"]) == 30 - run.record["updates"] > 0


def test_sweep_shows_every_metric_the_distances_and_the_best_by_its_monitor(cli):
    cli("-m", *LINE, "optimizer.lr=0.1,0.0,0.01", "train.monitor_mode=max").expect(0)
    data, runs = drawn(cli.folder / "sweep"), [cli.run(f"sweep/{n}") for n in range(3)]
    logged = {name for row in runs[0].rows for name in row} - {"step", "skipped"}
    assert {each["name"] for each in data["charts"]} == logged
    losses = [run.column("eval_loss")[-1] for run in runs]
    assert data["best"] == losses.index(max(losses)) != losses.index(min(losses))
    distances = [line["y"][-1] for line in chart(data, DISTANCE, "eval_loss")["lines"]]
    assert distances == pytest.approx([loss - losses[0] for loss in losses[1:]])


@given(st.lists(st.floats(-9, 9), min_size=1, max_size=300), st.integers(4, 50))
def test_downsampling_keeps_the_ends_and_the_extremes(values, most):
    kept = thin(dict(enumerate(values)), most)
    assert len(kept) <= most + 4 and (kept[0], kept[-1]) == (0, len(values) - 1)
    assert {min(values), max(values)} <= {values[step] for step in kept}
