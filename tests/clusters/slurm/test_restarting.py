"""A job goes on by itself after faults, on whatever nodes are left."""

import json
import random
import sys

import pytest

from tests.clusters.test_supervisor import (
    CHAOS,
    assert_as_if_undisturbed,
    assert_no_process_is_left,
    drawn_faults,
    summary,
)
from tests.faults import Unlucky, UnluckyLine, faults
from tests.hazards import using
from tests.support.cells import engines, over
from tests.support.command import wait_until
from tests.support.manual import DOCS, follow
from tests.support.results import update_error
from tests.worker.test_micro_batch_finder import MemoryLimited

pytestmark = [pytest.mark.slurm, pytest.mark.slow]

FIRST, SECOND = "127.0.0.1", "127.0.0.2"
RUN = ["train.steps=12", "train.batch_size=8", "train.log_every=1"]
LONG = [*using(UnluckyLine), *RUN, "train.steps=400", "optimizer=sgd", "+recipe.slow_from=2"]
ELASTIC = ["hardware.nodes=2", "hardware.min_nodes=1"]
CONTAINER = ["cluster.container='env PATH=/nonexistent'", f"cluster.python={sys.executable}"]


def wait_for_steps(run, ranks, after_restarts=0):
    """Until an attempt on so many ranks has taken a few steps."""

    def is_training():
        record = run.record
        assert record["state"] not in ("failed", "completed"), record
        is_later = record["restarts"] >= after_restarts and record["state"] == "running"
        has_steps = record["step"] >= (record["first_step"] or 0) + 4
        is_new = (
            not record["incidents"] or record["first_step"] == record["incidents"][-1]["saved_step"]
        )
        return is_later and is_new and has_steps and record["world_size"] == ranks

    wait_until(is_training, f"steps on {ranks} rank(s)")


def assert_ends_as_on_one_rank(cli, slurm, run, arguments):
    (cli.folder / "hold").unlink()
    calm = cli.train("calm", *arguments)
    start = cli.train("start", *arguments, "train.steps=1", "optimizer.lr=0")
    slurm.wait()
    assert (run.record["state"], run.column("step")) == ("completed", calm.column("step"))
    assert update_error(run.weights, calm.weights, start.weights) < 1e-5
    assert_no_process_is_left(cli)


def test_ranks_restart_inside_the_allocation_and_so_do_killed_tasks(cli, slurm):
    arguments = [*using(Unlucky), *RUN]
    cli.environment |= faults("SIGKILL forward 4 0", "task forward 8 1")
    run = slurm.submit("run", *arguments, "hardware.nodes=2")
    slurm.wait()
    del cli.environment["FAULTS"]
    assert_as_if_undisturbed(run, cli.train("calm", *arguments, "hardware.devices=2"))
    assert summary(run, "step", "action", "lost_steps") == [(4, "restart", 0), (8, "restart", 0)]
    assert run.record["incidents"][0]["node"] == FIRST
    assert slurm.job(run.record["job_id"])["Restarts"] == "0"


@pytest.mark.matrix
@pytest.mark.parametrize("fault", ["crash forward 5 1 always", "task forward 5 0 always"])
def test_fault_that_returns_fails_the_job(cli, slurm, fault):
    cli.environment |= faults(fault)
    run = slurm.submit("run", *using(Unlucky), *RUN, "hardware.nodes=2")
    slurm.wait()
    assert run.record["state"] == "failed" and "twice at step" in run.record["error"]
    assert slurm.job(run.record["job_id"])["JobState"] == "FAILED"


@pytest.mark.matrix(but=["fsdp*cpu"])
@over(ranks=[2], keep=engines("32"))
def test_elastic_job_starts_small_grows_at_a_requeue_and_outlives_a_node(cli, slurm, cell, ranks):
    cli.write("hold", "")
    arguments, other = [*LONG, *cell.overrides()], slurm.occupy(SECOND)
    run = slurm.submit("run", *arguments, *ELASTIC)
    wait_for_steps(run, ranks=1)
    slurm("scancel", other)
    slurm("scancel", "--signal=USR2", run.record["job_id"])
    wait_for_steps(run, ranks=2, after_restarts=1)
    with slurm.node_down(SECOND):
        wait_for_steps(run, ranks=1, after_restarts=2)
        assert slurm.job(run.record["job_id"])["Restarts"] == "1"  # in the same allocation
    assert_ends_as_on_one_rank(cli, slurm, run, arguments)
    expected = [("interruption", None, "requeue"), ("node", SECOND, "restart")]
    assert summary(run, "kind", "node", "action") == expected


@pytest.mark.matrix
@pytest.mark.parametrize("boxed", [[], CONTAINER], ids=["plain", "container"])
def test_elastic_job_grows_again_after_preemption_and_outlives_its_scripts_node(cli, slurm, boxed):
    cli.write("hold", "")
    run = slurm.submit("run", *LONG, *ELASTIC, *boxed)
    wait_for_steps(run, ranks=2)
    with slurm.node_down(SECOND):
        wait_for_steps(run, ranks=1, after_restarts=1)
    slurm.preempt_all()
    wait_for_steps(run, ranks=2, after_restarts=2)
    with slurm.node_down(FIRST):
        wait_for_steps(run, ranks=1, after_restarts=3)
    slurm("scancel", "--signal=USR2", run.record["job_id"])
    wait_for_steps(run, ranks=1, after_restarts=4)
    assert slurm.job(run.record["job_id"])["ExcNodeList"] == FIRST
    assert_ends_as_on_one_rank(cli, slurm, run, LONG)
    expected = [(SECOND, "restart"), (None, "requeue"), (FIRST, "requeue"), (None, "requeue")]
    assert summary(run, "node", "action") == expected


@pytest.mark.matrix
@pytest.mark.parametrize(("nodes", "action"), [(ELASTIC, "restart"), ([], "requeue")])
def test_node_on_which_ranks_keep_dying_is_left_out(cli, slurm, nodes, action):
    cli.write("hold", "")
    cli.environment |= faults(f"device forward 4 {FIRST} always")
    run = slurm.submit("run", *LONG, *nodes)
    wait_until(lambda: run.record["nodes"] == [SECOND], "the run to move")
    del cli.environment["FAULTS"]
    assert_ends_as_on_one_rank(cli, slurm, run, LONG)
    assert summary(run, "node", "action") == [(FIRST, "restart"), (FIRST, action)]


@pytest.mark.matrix
@pytest.mark.cpu_only
@pytest.mark.parametrize("boxed", [[], CONTAINER], ids=["plain", "container"])
def test_bad_node_is_kept_if_the_request_allows_no_other(cli, slurm, boxed):
    cli.environment |= faults(*(f"SIGKILL forward {step} 0" for step in (3, 6, 9)))
    run = slurm.submit("run", *using(UnluckyLine), *RUN, f"cluster.exclude={SECOND}", *boxed)
    slurm.wait()
    assert (run.record["state"], len(run.record["incidents"])) == ("completed", 3)


@pytest.mark.matrix
def test_size_that_does_not_fit_in_memory_is_not_chosen_again(cli, slurm):
    other = slurm.occupy(SECOND)
    limited = [*using(MemoryLimited), *RUN, "+recipe.most=4"]
    run = slurm.submit("run", *limited, *ELASTIC)
    wait_until(lambda: run.record["incidents"] and slurm.status("run")[0]["state"] == "queued")
    slurm("scancel", other)
    slurm.wait()
    assert (run.record["state"], run.record["world_size"]) == ("completed", 2)
    assert summary(run, "kind", "action") == [("memory", "requeue")]


@pytest.mark.matrix
@pytest.mark.draws(1)
@over(ranks=[2], keep=engines("16"))
def test_job_completes_through_random_faults_preemption_and_a_lost_node(
    cli, slurm, cell, ranks, seed
):
    arguments = [*using(Unlucky), *RUN, *CHAOS, "train.steps=80", *cell.overrides()]
    calm, draw = (
        cli.train("calm", *arguments, "hardware.devices=2"),
        random.Random(f"{seed} {cell}"),
    )
    cli.write("hold", "")
    print(drawn := drawn_faults(draw.random(), 25))
    cli.environment |= faults(*drawn) | {"SHORTEST_TIMEOUT": "4"}
    run = slurm.submit("run", *arguments, "hardware.nodes=2", "+recipe.slow_from=30")
    wait_until(lambda: run.step() > 32 and run.record["restarts"] >= len(drawn))
    with slurm.node_down(draw.choice([FIRST, SECOND])):
        wait_until(lambda: slurm.status("run")[0]["state"] == "queued")
    wait_for_steps(run, ranks=2, after_restarts=len(drawn) + 1)
    slurm.preempt_all()
    wait_until(lambda: len(run.record["incidents"]) >= len(drawn) + 2)
    (cli.folder / "hold").unlink()
    slurm.wait()
    print(json.dumps(run.record["incidents"], indent=1))
    assert_as_if_undisturbed(run, calm)
    assert_no_process_is_left(cli)


@pytest.mark.matrix
def test_queued_jobs_name_results_that_do_not_exist_yet_and_wait_through_a_requeue(cli, slurm):
    cli.write("hold", "")
    first = slurm.submit("first", *LONG, "train.eval_every=100")
    weights = "checkpoint.init_from=first/model.safetensors"
    second = slurm.submit("second", *using(UnluckyLine), *RUN, weights, "cluster.after=first")
    cli("evaluate", "second", "cluster.after=second", "hydra.run.dir=third").expect(0)
    wait_for_steps(first, ranks=1)
    slurm("scancel", "--signal=USR2", first.record["job_id"])
    wait_until(lambda: first.record["incidents"])
    assert slurm.status("second")[0]["state"] == "queued"
    (cli.folder / "hold").unlink()
    slurm.wait()
    by_hand = cli.train("by_hand", *using(UnluckyLine), *RUN, weights)
    assert second.column("loss") == by_hand.column("loss")
    assert cli.run("third").column("eval_loss") == by_hand.column("eval_loss")


@pytest.mark.matrix
@pytest.mark.cpu_only
def test_later_job_is_cancelled_with_the_reason_and_can_be_resumed(cli, slurm):
    line = [*using(UnluckyLine), *RUN]
    cli.environment |= faults("assert forward 5 0")
    others = [slurm.occupy(node) for node in (FIRST, SECOND)]
    slurm.submit("first", *line)
    del cli.environment["FAULTS"]
    more = ["checkpoint.load=first", "train.steps=20", "cluster.after=first"]
    second = slurm.submit("second", *more)
    slurm("scancel", *others)
    slurm.wait()
    (seen,) = slurm.status("second")
    assert seen["state"] == "cancelled" and "device-side assert" in seen["reason"]
    cli("resume", "second").refused("first is failed", "resume it first")
    cli("resume", "first").expect(0)
    cli("resume", "second", "cluster.wait=true").expect(0)
    assert (second.record["first_step"], second.record["step"]) == (12, 20)


@pytest.mark.matrix
@pytest.mark.cpu_only
def test_the_guides_examples_run(cli, slurm):
    follow(cli, DOCS / "guides" / "restarts.md")
    assert cli.run("outputs/tuned/evaluations/1").record["state"] == "completed"
