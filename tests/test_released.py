"""Programs that were written against a release, and folders that it stored, keep working."""

import json
import shutil

import pytest

from launcher.checkpoints import manifest
from tests import recipes
from tests.support.plain import Setting, plain_run
from tests.support.results import update_error
from tests.support.server import RELEASED, ROOT

pytestmark = pytest.mark.slow

RESULTS = json.loads((RELEASED / "results.json").read_text())


@pytest.mark.matrix(but=["hooked"])
@pytest.mark.parametrize("strategy", RESULTS)
def test_project_written_for_a_release_reproduces_its_results(cli, strategy):
    shutil.copytree(RELEASED / "project", cli.folder, dirs_exist_ok=True)
    run = cli.train("run", "experiment=theirs", f"strategy={strategy}")
    expected = dict(RESULTS[strategy])
    for row, then in zip(run.rows, expected.pop("rows"), strict=True):
        # Processors round fp16 products differently.
        assert {name: row[name] for name in then} == pytest.approx(then, rel=5e-3)
    assert set(run.record["notices"]) >= set(expected.pop("notices"))
    assert {name: json.loads((run.path / name).read_text()) for name in expected} == expected

    cli("resume", "run", "train.steps=7").expect(0)
    assert run.record["step"] == 7


@pytest.mark.cpu_only  # which drew the dropout masks of its finished run
def test_stopped_sweep_is_shown_and_finished(cli):
    shutil.copytree(RELEASED / "sweep", cli.folder / "sweep")
    records = json.loads(cli("status", "sweep", "--json").expect(0).out)
    assert [record["state"] for record in records] == ["completed", *["stopped"] * 3]
    assert "step 4" in cli("logs", "sweep").expect(0).out
    cli("report", "sweep").expect(0)

    cli("resume", "sweep", "recipe.event=null").expect(0)
    runs = [cli.run(f"sweep/{job}") for job in range(4)]
    assert [run.record["first_step"] for run in runs] == [0, 4, 0, 0]
    initial = plain_run(recipes.Tangle, Setting()).initial
    for run in runs[1:]:
        assert update_error(run.weights, runs[0].weights, initial) < 1e-5


FIXTURES = sorted((ROOT / "tests" / "formats").glob("format-*"))


@pytest.mark.parametrize("fixture", FIXTURES, ids=lambda path: path.name)
def test_every_released_format_opens(cli, fixture):
    shutil.copytree(fixture, cli.folder / "run")
    assert json.loads(cli("status", "run", "--json").expect(0).out)[0]["state"] == "stopped"
    cli("report", "run").expect(0)
    # Format 3 was written by seven ranks that split each block, and format 5 by three.
    fewer = ["strategy.tensor_parallel=1"] * (fixture.name == "format-3")
    fewer += ["hardware.devices=2"] * (fixture.name in ("format-3", "format-5"))
    cli("resume", "run", *fewer).expect(0)
    run, expected = cli.run("run"), plain_run(recipes.Tangle, Setting("adamw"), poison=2)
    assert update_error(run.weights, expected.weights, expected.initial) < 5e-3
    assert run.column("step") == [*range(1, 10), 9]
    assert run.column("loss_scale")[-1] == 128


def test_present_format_has_a_fixture():
    assert FIXTURES[-1].name == f"format-{manifest.FORMAT}"


@pytest.mark.cpu_only
@pytest.mark.parametrize("folder", ["search", "lightning", "lora"])
def test_run_started_by_release_0_2_resumes_to_the_same_metrics(cli, folder):
    shutil.copytree(RELEASED / "0.2.0", cli.folder, dirs_exist_ok=True)
    cli("resume", folder).expect(0)
    results = json.loads((cli.folder / "results.json").read_text())
    for name in (name for name in results if name.startswith(folder)):
        metrics = cli.run(name).record["metrics"]
        assert {key: metrics[key] for key in results[name]} == pytest.approx(
            results[name], rel=1e-4
        )
