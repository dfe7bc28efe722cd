"""A job that SLURM interrupts ends with the same weights as an uninterrupted run."""

import sys

import pytest

from tests.hazards import using
from tests.support.command import wait_until
from tests.support.results import assert_identical
from tests.worker.test_micro_batch_finder import AUTO, MemoryLimited, assert_same_training

pytestmark = [pytest.mark.slurm, pytest.mark.slow]

RUN = ["recipe=eventful", "train.steps=130", "train.batch_size=6", "precision=16"]
# As in a container, the tasks find none of SLURM's programs.
CONTAINER = ["cluster.container='env PATH=/nonexistent'", f"cluster.python={sys.executable}"]


def start(cli, slurm, name, *overrides):
    """Each step is slow until the file `hold` is gone, so the run would take over a minute."""
    cli.write("hold", "")
    return slurm.submit(name, *RUN, "+recipe.hold=hold", *overrides)


def assert_finish_as_if_uninterrupted(cli, slurm, runs, ranks):
    wait_until(lambda: all(run.record.get("first_step") for run in runs), "a resumed attempt")
    assert all(run.record["restarts"] and run.record["first_step"] < 130 for run in runs)
    (cli.folder / "hold").unlink()
    whole = cli.train("whole", *RUN, f"hardware.devices={ranks}")
    slurm.wait()
    for run in runs:
        assert (run.record["state"], run.record["error"]) == ("completed", None)
        assert_identical(run.weights, whole.weights)
        assert run.column("step") == whole.column("step")


def test_job_is_requeued_at_a_real_time_limit_and_matches_an_uninterrupted_run(cli, slurm):
    limited = ["hardware.nodes=2", "cluster.time=1"]
    runs = [start(cli, slurm, "run", *limited), start(cli, slurm, "boxed", *limited, *CONTAINER)]
    assert_finish_as_if_uninterrupted(cli, slurm, runs, ranks=2)


@pytest.mark.matrix
def test_preempted_job_resumes_exactly_with_or_without_grace_time(cli, slurm):
    runs = [start(cli, slurm, name, f"cluster.partition={name}") for name in ("main", "grace")]
    runs.append(start(cli, slurm, "boxed", "cluster.partition=grace", *CONTAINER))
    wait_until(lambda: all(run.step() >= 3 for run in runs))
    slurm.preempt_all()
    assert_finish_as_if_uninterrupted(cli, slurm, runs, ranks=1)


@pytest.mark.matrix
def test_job_resumes_exactly_after_a_node_failure(cli, slurm):
    run = start(cli, slurm, "run", "hardware.nodes=2", "checkpoint.every=2")
    wait_until(lambda: run.step() >= 5)
    with slurm.node_down("127.0.0.2"):
        wait_until(lambda: slurm.status("run")[0]["state"] == "queued")
    assert_finish_as_if_uninterrupted(cli, slurm, [run], ranks=2)


def test_cancelled_job_saves_and_stays_cancelled_until_resumed(cli, slurm):
    runs = [start(cli, slurm, name) for name in ("ours", "theirs")]
    capped = start(cli, slurm, "capped", "cluster.max_requeues=0")
    wait_until(lambda: all(run.step() >= 3 for run in [*runs, capped]))
    cli("cancel", "ours").expect(0)
    slurm("scancel", runs[1].record["job_id"])
    slurm("scancel", "--signal=USR2", capped.record["job_id"])
    slurm.wait()
    assert capped.record["state"] == "stopped" and "max_requeues=0" in capped.record["reason"]
    for run in runs:
        assert run.record["state"] == "cancelled"
        assert run.checkpoints == [f"step-{run.record['step']:06d}"]
    cli("resume", "ours").expect(0)
    assert_finish_as_if_uninterrupted(cli, slurm, runs[:1], ranks=1)


@pytest.mark.matrix
def test_two_nodes_restart_together_when_one_runs_out_of_memory(cli, slurm):
    limited = [*using(MemoryLimited), "+recipe.most=12", "+recipe.later=7", "train.log_every=1"]
    run = slurm.submit("run", *limited, *AUTO, "hardware.nodes=2", "strategy=fsdp")
    slurm.wait()
    assert (run.record["state"], run.record["restarts"]) == ("completed", 0)
    assert (run.record["first_step"], run.record["micro_batch_size"]) == (5, 6)
    assert_same_training(run)
