import json
import os
import re
import signal
import sys

import pytest

from tests.support.command import wait_until
from tests.support.manual import follow
from tests.support.results import assert_identical
from tests.support.server import ROOT

pytestmark = [pytest.mark.slurm, pytest.mark.slow]

LINE = ["recipe=line", "train.steps=4"]
HELD = ["cluster=slurm", "+cluster.extra.hold=true"]


@pytest.mark.matrix(but=["cuda-colossalai"])
@pytest.mark.gpu_too
@pytest.mark.parametrize(
    "engine", ["colossalai precision=16", "fsdp precision=bf16", "deepspeed strategy.stage=3"]
)
def test_two_nodes_match_two_local_ranks(cli, slurm, engine):
    arguments = ["recipe=stochastic", "train.steps=9", *f"strategy={engine}".split()]
    run = cli.train("run", *arguments, "cluster=slurm", "cluster.wait=true", "hardware.nodes=2")
    slurm.wait()
    job = slurm.job(run.record["job_id"])
    assert (job["JobState"], job["NumNodes"]) == ("COMPLETED", "2")
    assert run.record["plugins"]["hardware"].endswith(cli.hardware.upper())
    assert_identical(run.weights, cli.train("local", *arguments, "hardware.devices=2").weights)


def test_sweep_is_one_array_and_the_command_returns_while_it_waits(cli, slurm):
    slurm("scontrol", "update", "partition=main", "state=down")
    try:
        arguments = ["-m", *LINE, "precision=32,16,bf16", "cluster=slurm", "hydra.sweep.dir=sweep"]
        array = re.search(r"jobs (\d+)_0 to \1_2", cli(*arguments).expect(0).out)[1]
        assert slurm("squeue", "-ho", "%i %T").split() == [f"{array}_[0-2%3]", "PENDING"]
        wait_until(lambda: slurm.status("sweep")[0]["reason"] == "PartitionDown")
        assert [record["state"] for record in slurm.status("sweep")] == ["queued"] * 3
    finally:
        slurm("scontrol", "update", "partition=main", "state=up")
    slurm.wait()
    dtypes = [record["compute_dtype"] for record in slurm.status("sweep")]
    assert dtypes == ["float32", "float16", "bfloat16"]
    assert "step 4" in cli("logs", "sweep/1").out


@pytest.mark.cpu_only
def test_sweep_gets_arrays_per_resource_request_and_status_calls_squeue_once(cli, slurm):
    grid = ["hardware.nodes=1,2", "seed=range(5)", "cluster.array_throttle=2"]
    result = cli("-m", *LINE, *HELD, *grid, "hydra.sweep.dir=sweep").expect(0)
    assert result.out.count("submitted") == 4  # the site takes 4 tasks an array
    jobs = [slurm.job(record["job_id"]) for record in slurm.status("sweep")]
    assert [job["NumNodes"][0] for job in jobs] == list("1111122222")
    assert jobs[0]["ArrayTaskThrottle"] == "2"

    spy = slurm.with_program("squeue", 'echo >> asked; exec $REAL "$@"')
    cli("status", "sweep", PATH=spy).expect(0)
    assert (cli.folder / "asked").read_text() == "\n"

    cli("cancel", "sweep").expect(0)
    assert {record["state"] for record in slurm.status("sweep")} == {"cancelled"}


def test_job_runs_the_code_that_was_submitted(cli, slurm):
    source = "from tests.recipes import Line\nimport helper\n\nclass Mine(Line):\n"
    cli.write(
        "mine.py", source + "    def prepare(self): print(helper.WORD, open('d/x.bin').read())"
    )
    cli.write("helper.py", "WORD = 'submitted'")
    cli.write("d/x.bin", "data")
    cli.write("env/pyvenv.cfg", "")
    text = 'it\'s $(touch pwned) `id` "x" #y \\z'
    site = f"comment: {text!r}\n".replace("\\'", "''").replace("\\\\", "\\")
    cli.write(
        "conf/cluster/site.yaml", site + "time: 12:00:00\nsetup:\n- export X=${HOME}; echo set up"
    )
    run = slurm.submit("run", *LINE, "recipe._target_=mine.Mine", HELD[1], "cluster=site")
    job_id = run.record["job_id"]
    assert slurm.job(job_id)["TimeLimit"] == "12:00:00"
    assert slurm("squeue", "-ho", "%k") == text + "\n"
    cli.write("helper.py", "raise SystemExit('edited')")
    slurm("scontrol", "release", job_id)
    slurm.wait()
    assert run.record["state"] == "completed" and "submitted data" in run.log()
    assert "set up" in next(run.path.glob("slurm/*.out")).read_text()
    assert not list(run.path.rglob("pyvenv.cfg")) and not list(cli.folder.rglob("pwned"))


def test_rank_that_raises_fails_the_job(cli, slurm):
    event = ["recipe=eventful", "+recipe.event=raise", "+recipe.rank=1", "hardware.nodes=2"]
    run = cli.train("run", *event, "cluster=slurm", "cluster.wait=true", status=1)
    slurm.wait()
    assert slurm.job(run.record["job_id"])["JobState"] == "FAILED"
    assert "the recipe's own mistake" in cli("status", "run").out
    assert "ZeroDivisionError" in cli("logs", "run", "--rank", "1").out


@pytest.mark.cpu_only
def test_job_that_dies_before_python_is_not_shown_as_alive(cli, slurm):
    slurm.submit("run", *LINE, "cluster.setup='echo no such module; exit 3'")
    slurm.wait()
    (record,) = slurm.status("run")
    assert record["state"] == "failed" and "ended as FAILED" in record["error"]
    assert "no such module" in cli("logs", "run").out


@pytest.mark.cpu_only
def test_sbatch_error_leaves_no_job_queued(cli, slurm):
    arguments = ["cluster=slurm", "cluster.partition=main,absent", "hydra.sweep.dir=sweep"]
    cli("-m", *LINE, *arguments).refused("invalid partition specified: absent")
    slurm.wait()
    assert [cli.run(f"sweep/{job}").record["state"] for job in (0, 1)] == ["failed"] * 2
    cli("-m", *LINE, "cluster=local,slurm").refused("cannot mix")


@pytest.mark.cpu_only
def test_gpu_request_reaches_slurm_and_is_checked_in_the_job(cli, gpu_slurm):
    arguments = [
        "hardware.nodes=2",
        "hardware.devices=2",
        "cluster.mem=1G",
        "cluster.time=2-00:00:00",
    ]
    result = cli(*LINE, *HELD, *arguments, "cluster.exclude=null", "hydra.run.dir=big").expect(0)
    assert "hardware=cuda" in result.out  # what the partition has
    job = gpu_slurm.job(cli.run("big").record["job_id"])
    asked = [job[key] for key in ("TresPerNode", "NumTasks", "MinMemoryNode", "TimeLimit")]
    assert asked[0].endswith("gpu:2") and asked[1:] == ["4", "1G", "2-00:00:00"]
    gpu_slurm("scancel", job["JobId"])
    assert gpu_slurm.status("big")[0]["state"] == "cancelled"

    hidden = "cluster.container='env CUDA_VISIBLE_DEVICES='"
    run = gpu_slurm.submit("small", *LINE, hidden, f"cluster.python={sys.executable}")
    gpu_slurm.wait()
    assert run.record["state"] == "failed" and "no such device" in run.record["error"]


SEARCH = ["-m", *LINE, "hydra/sweeper=optuna", "optimizer.lr=interval(0.01,0.1)", "cluster=slurm"]
SEARCH += ["hydra.sweeper.n_trials=2", "hydra.sweeper.n_jobs=1", "hydra.sweep.dir=sweep"]


def test_search_outlives_its_terminal(cli, slurm):
    command = cli.start(*SEARCH)
    wait_until(lambda: "submitted job" in command.printed())
    assert not command.descendants()
    os.killpg(command.pid, signal.SIGHUP)
    command.wait()
    wait_until((cli.folder / "sweep/optimization_results.yaml").exists)
    assert [record["state"] for record in slurm.status("sweep")] == ["completed"] * 2
    assert [path.name for path in cli.folder.glob("sweep/.launcher/code-*")] == ["code-1"]


@pytest.mark.matrix
def test_interrupted_search_leaves_its_trial_to_a_resume_that_need_not_wait(cli, slurm):
    command = cli.start(*SEARCH, HELD[1])
    wait_until(lambda: "submitted job" in command.printed())
    command.signal(signal.SIGINT)
    command.wait().expect(130)
    wait_until(lambda: "is not running" in cli("status", "sweep").out)
    cli("resume", "sweep", "cluster.wait=false", "cluster.extra.hold=false").expect(0)
    following = cli.start("resume", "sweep")
    wait_until(lambda: "following it" in following.printed())
    slurm("scontrol", "release", cli.run("sweep/0").record["job_id"])
    assert "best: job" in following.wait().expect(0).out
    assert [(r["cluster"], r["restarts"]) for r in slurm.status("sweep")] == [("slurm", 0)] * 2


def test_srun_in_the_users_own_batch_script_matches_a_local_run(cli, slurm):
    launch = f"srun {sys.executable} -m launcher {' '.join(LINE)}"
    lines = [f"{launch} hardware.nodes=2 hydra.run.dir=run", f"{launch}; echo status $?"]
    cli.write("job.sh", "\n".join(["#!/bin/sh", "#SBATCH -N 2 -o job.out", *lines]))
    slurm("sbatch", "job.sh")
    slurm.wait()
    assert_identical(
        cli.run("run").weights, cli.train("local", *LINE, "hardware.devices=2").weights
    )
    printed = (cli.folder / "job.out").read_text()
    assert "srun started 2 task(s) on 2 node(s), but hardware.nodes=1" in printed
    assert "status 2" in printed and not list(cli.folder.glob(".launcher-*"))


@pytest.mark.matrix
def test_manuals_examples_run(cli, slurm):
    follow(cli, ROOT / "docs" / "guides" / "slurm.md")


@pytest.mark.matrix
def test_evaluate_runs_as_a_job_of_its_own(cli, slurm):
    run = cli.train("run", "recipe=line", "train.steps=4")
    shown = cli("evaluate", "run", "--json", "cluster=slurm", "hardware.nodes=2").expect(0)
    assert "submitted job" in shown.err
    assert json.loads(shown.out)["eval_loss"] == pytest.approx(run.rows[-1]["eval_loss"], rel=1e-5)


@pytest.mark.cpu_only
def test_queued_tasks_that_get_scancel_are_cancelled(cli, slurm):
    out = cli("-m", *LINE, "seed=0,1,2", *HELD, "hydra.sweep.dir=sweep").expect(0).out
    array = re.search(r"jobs (\d+)_0", out)[1]
    slurm("scancel", f"{array}_1")
    assert [each["state"] for each in slurm.status("sweep")] == ["queued", "cancelled", "queued"]
    slurm("scancel", array)
    assert [each["state"] for each in slurm.status("sweep")] == ["cancelled"] * 3


@pytest.mark.cpu_only
def test_job_files_that_hold_a_secret_are_readable_only_by_the_owner(cli, slurm):
    setup = "cluster.setup='test ${oc.env:MY_TOKEN} = $MY_TOKEN || exit 1'"
    run = cli.train(
        "run", *LINE, "cluster=slurm", "cluster.wait=true", setup, MY_TOKEN="s3cr3t-value"
    )
    slurm.wait()  # its task may still be writing the record
    files = [path for path in run.path.rglob("*") if path.is_file() and path.suffix != ".pyc"]
    holders = [path for path in files if b"s3cr3t-value" in path.read_bytes()]
    assert any(path.suffix == ".sh" for path in holders)
    assert {path.stat().st_mode & 0o777 for path in holders} == {0o600}
