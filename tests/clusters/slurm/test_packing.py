"""`cluster.pack`: runs that share a SLURM job still end, stop and go on each by itself."""

import shutil
import time

import pytest

from tests.support.command import wait_until
from tests.support.results import assert_identical

pytestmark = [pytest.mark.slurm, pytest.mark.slow]

RUN = ["recipe=eventful", "train.steps=130", "train.batch_size=6"]
PACKED = ["-m", *RUN, "+recipe.hold=hold", "cluster=slurm", "hydra.sweep.dir=sweep"]


def states(slurm):
    return [record["state"] for record in slurm.status("sweep")]


def wait_for_states(slurm, *expected):
    wait_until(lambda: time.sleep(0.3) or states(slurm) == list(expected), f"the states {expected}")


@pytest.mark.matrix(but=["cpu-2-limit"])
@pytest.mark.parametrize("event", ["limit", "preemption"])
@pytest.mark.parametrize("nodes", [1, 2])
def test_failure_cancel_and_requeue_reach_only_the_runs_that_they_concern(cli, slurm, nodes, event):
    cli.write("hold", "")
    events = "+recipe.event=none,raise,cancelled,SIGKILL"
    cli(*PACKED, events, "cluster.pack=4", f"hardware.nodes={nodes}").expect(0)
    runs = [cli.run(f"sweep/{job}") for job in range(4)]
    (job_id,) = {run.record["job_id"] for run in runs}
    wait_for_states(slurm, "running", "failed", "running", "failed")
    wait_until(lambda: runs[2].step() >= 3)
    cli("cancel", "sweep/2").expect(0)
    assert runs[2].checkpoints and slurm.job(job_id)["JobState"] == "RUNNING"

    slurm("scancel", "--signal=USR2", job_id) if event == "limit" else slurm.preempt_all()
    wait_until(lambda: runs[0].record["first_step"], "the requeued run")
    assert states(slurm) == ["running", "failed", "cancelled", "failed"]
    assert [run.record["restarts"] for run in runs[:3]] == [1, 0, 0]

    cli("resume", "sweep", "recipe.event=none").expect(0)  # beside the run that is still going
    assert len({run.record["job_id"] for run in runs}) == 2
    (cli.folder / "hold").unlink()
    whole = cli.train("whole", *RUN, f"hardware.devices={nodes}")
    slurm.wait()
    for run in runs:
        assert_identical(run.weights, whole.weights)


@pytest.mark.cpu_only
def test_packs_form_an_array_and_leave_the_queue_with_their_last_run(cli, slurm):
    cli(*PACKED, "seed=range(5)", "cluster.pack=2", "+cluster.extra.hold=true").expect(0)
    ids = [record["job_id"] for record in slurm.status("sweep")]
    assert [each.partition("_")[2] for each in ids] == list("00112")
    assert slurm.job(ids[0])["CPUs/Task"] == "2"
    for job in (0, 2, 3):
        cli("cancel", f"sweep/{job}").expect(0)
    assert slurm("squeue", "-hro", "%i").split() == [ids[0], ids[4]]
    assert states(slurm) == ["cancelled", "queued", "cancelled", "cancelled", "queued"]
    cli("cancel", "sweep").expect(0)
    assert not slurm("squeue", "-h")


@pytest.mark.matrix
def test_job_waits_for_one_run_of_a_pack_whose_others_fail_or_are_deleted(cli, slurm):
    events = "+recipe.event=none,raise,deleted"
    cli(*PACKED, events, "cluster.pack=3", "+cluster.extra.hold=true").expect(0)
    after = {
        job: slurm.submit(f"after-{job}", *RUN, f"cluster.after=sweep/{job}") for job in (0, 1)
    }
    shutil.rmtree(cli.folder / "sweep/2")
    slurm("scontrol", "release", cli.run("sweep/0").record["job_id"])
    slurm.wait()
    assert states(slurm) == ["completed", "failed"]
    assert [run.record["state"] for run in after.values()] == ["completed", "cancelled"]


@pytest.mark.matrix
def test_search_packs_and_prunes_its_trials(cli, slurm):
    search = ["hydra/sweeper=optuna", "hydra.sweeper.n_trials=6", "hydra.sweeper.pruner=asha"]
    search += ["optimizer.lr=tag(log,interval(1e-4,1e-1))", "hydra.sweeper.sampler.seed=0"]
    cli(*PACKED, *search, "train.eval_every=10", "cluster.pack=3", "hydra.sweeper.n_jobs=3").expect(
        0
    )
    assert len({record["job_id"] for record in slurm.status("sweep")}) == 2
    assert set(states(slurm)) == {"completed", "pruned"}
