"""Grids, and what they write when they end."""

import csv
import json
import os
import re

import pytest

from tests.recipes import Line
from tests.reports.test_report import drawn
from tests.support.command import wait_until

pytestmark = pytest.mark.slow

LINE = ["recipe=line", "train.steps=4", "hydra.sweep.dir=sweep"]


def states(cli):
    return [record["state"] for record in json.loads(cli("status", "sweep", "--json").out)]


@pytest.mark.gpu_too
def test_sweep_ends_with_one_table_and_a_report(cli):
    result = cli("-m", *LINE, "precision=32,16,bf16", "hardware.devices=1,2").expect(0)
    header = next(line for line in result.out.splitlines() if line.startswith("run "))
    assert header.split() == [
        *("run", "precision", "hardware.devices", "state", "step", "loss", "eval_loss"),
        *("skipped", "samples_per_s", "peak_memory_mb"),
    ]
    dtypes = [cli.run(f"sweep/{job}").record["compute_dtype"] for job in (0, 2, 4)]
    assert dtypes == ["float32", "float16", "bfloat16"]
    with (cli.folder / "sweep/summary.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert [row["hardware.devices"] for row in rows] == ["1", "2"] * 3
    assert float(rows[5]["eval_loss"]) == cli.run("sweep/5").record["metrics"]["eval_loss"]
    page = (cli.folder / "sweep/report.html").read_text()
    labels = [run["label"] for run in drawn(cli.folder / "sweep")["runs"]]
    assert len(labels) == 6 and "precision=bf16 hardware.devices=2" in labels[-1]
    markup = re.sub(r"(?s)(<script[^>]*>).*?</script>", r"\1", page)
    assert not re.search(r"src=|href=", markup), "the page needs another file"


@pytest.mark.cpu_only
def test_every_job_is_checked_before_any_starts(cli):
    arguments = ["-m", *LINE, "strategy=ddp,colossalai_gemini", "precision=32,bf16"]
    cli(*arguments).refused("job 2", "skip_unsupported=true")
    assert not (cli.folder / "sweep").exists()
    assert "left out job 2" in cli(*arguments, "skip_unsupported=true").expect(0).out
    assert states(cli) == ["completed"] * 3


def test_sweep_continues_after_a_failed_job_and_resume_reruns_only_that_job(cli):
    result = cli("-m", *LINE, "recipe=eventful", "+recipe.event=null,raise,none").expect(1)
    assert "the recipe's own mistake" in result.err
    assert states(cli) == ["completed", "failed", "completed"]
    cli("resume", "sweep", "recipe.event=null").expect(0)
    assert [cli.run(f"sweep/{job}").record["restarts"] for job in range(3)] == [0, 1, 0]


def test_parallel_jobs_run_at_once_and_cancel_stops_the_whole_sweep(cli):
    cli.write("hold", "")
    held = ["recipe=eventful", "+recipe.hold=hold", "train.steps=2000"]
    command = cli.start("-m", *LINE, *held, "seed=0,1,2", "cluster.parallel=2")
    wait_until(lambda: cli.run("sweep/0").step() and cli.run("sweep/1").step())
    assert states(cli) == ["running", "running", "queued"]
    cli("cancel", "sweep").expect(0)
    command.wait().expect(75)
    assert states(cli) == ["cancelled"] * 3


class Spy(Line):
    def model(self):
        print("device", os.environ["LOCAL_RANK"])
        return super().model()


def test_parallel_jobs_get_separate_devices(cli):
    spy = [f"recipe._target_={__name__}.Spy", "hardware.devices=2", "cluster.parallel=2"]
    cli("-m", *LINE, *spy, "seed=0,1").expect(0)
    logs = [cli.run(f"sweep/{job}").log(rank) for job in (0, 1) for rank in (0, 1)]
    assert [re.search(r"device (\d)", log)[1] for log in logs] == list("0123")


def test_sweeper_params_take_numeric_options(cli):
    cli.write(
        "conf/experiment/grid.yaml",
        "hydra: {mode: MULTIRUN, sweeper: {params: {precision: '32,16'}}}",
    )
    cli(*LINE, "experiment=grid").expect(0)
    assert [cli.run(f"sweep/{job}").record["precision"] for job in range(2)] == ["32", "16"]
