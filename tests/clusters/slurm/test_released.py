"""A job that release 0.1.0 submitted is still in the queue when the launcher is upgraded."""

import json
import shutil
import sys

import pytest

from tests import recipes
from tests.support.plain import Setting, plain_run
from tests.support.results import update_error
from tests.support.server import RELEASED

pytestmark = [pytest.mark.slurm, pytest.mark.slow]

# What the release pickled for submitit to call.
TASK = "from launcher.clusters.slurm.task import run_task; run_task('queued')"


@pytest.fixture
def queued(cli, slurm):
    """The stored run, tied to a held job of this cluster."""
    run = cli.run("queued")
    shutil.copytree(RELEASED / "queued", run.path)
    script = f'srun {sys.executable} -c "{TASK}"'.replace("'queued'", f"'{run.path}'")
    job_id = slurm("sbatch", "--parsable", "--hold", "--nodes=2", "--wrap", script).strip()
    (run.path / "run.json").write_text(json.dumps({**run.record, "job_id": job_id}))
    plan = run.path / ".launcher" / "plan.json"
    plan.write_text(plan.read_text().replace('"/project"', f'"{cli.folder}"'))
    assert slurm.status("queued")[0]["state"] == "queued"
    return run


def assert_trained(run):
    expected = plain_run(recipes.Tangle, Setting())
    assert run.record["state"] == "completed"
    assert update_error(run.weights, expected.weights, expected.initial) < 1e-5


@pytest.mark.cpu_only
def test_job_queued_by_an_old_release_runs_from_its_stored_plan(slurm, queued):
    slurm("scontrol", "release", queued.record["job_id"])
    slurm.wait()
    assert_trained(queued)


@pytest.mark.cpu_only
def test_job_queued_by_an_old_release_can_be_cancelled_and_resumed(cli, slurm, queued):
    cli("cancel", "queued").expect(0)
    assert slurm.status("queued")[0]["state"] == "cancelled"
    cli("resume", "queued", "cluster.extra.hold=false", "cluster.wait=true").expect(0)
    assert_trained(queued)
    assert "export X=${HOME}\n" in next(queued.path.glob("slurm/*.sh")).read_text()
