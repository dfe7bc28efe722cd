import csv
import html
import io
import math

from hypothesis import given
from hypothesis import strategies as st

from launcher.reports import table

LINE = ["recipe=line", "train.steps=4", "hydra.sweep.dir=sweep"]


def test_users_text_stays_text(cli):
    texts = ["<script>alert(1)</script>", "=cmd|calc"]
    values = ",".join(f"'{text}'" for text in texts)
    cli("-m", *LINE, "recipe=eventful", f"+recipe.event={values}").expect(0)
    page = (cli.folder / "sweep/report.html").read_text()
    assert html.escape(texts[0]) in page and "<script" not in page
    assert ",'=cmd|calc," in (cli.folder / "sweep/summary.csv").read_text()


@given(st.text("=+-@ \t\r\n,\"'1e.A(", min_size=1, max_size=5))
def test_no_cell_is_a_formula(text):
    _, (cell,) = csv.reader(io.StringIO(table.as_csv([{"note": text}]), newline=""))
    assert cell in (text, f"'{text}")
    assert not cell.lstrip().startswith(tuple("=+-@")) or math.isfinite(float(cell))


def test_skipped_steps_are_marked_in_a_runs_report(cli):
    run = cli.train(
        "run", *LINE[:2], "train.steps=30", "precision=16", "precision.initial_scale=1e7"
    )
    cli("report", "run").expect(0)
    marks = (run.path / "report.html").read_text().count('class="skip"')
    assert marks == 30 - run.record["updates"] > 0
