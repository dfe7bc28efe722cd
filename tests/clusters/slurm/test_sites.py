"""What real sites do: variables, limits, busy controllers, several clusters."""

import shutil
import sys

import pytest

from launcher.clusters.slurm.site import Node, parse_nodes

pytestmark = [pytest.mark.slurm, pytest.mark.slow]

LINE = ["recipe=line", "train.steps=4"]
HELD = [*LINE, "cluster=slurm", "+cluster.extra.hold=true"]
TIMED_OUT = "echo 'sbatch: error: Socket timed out on send/recv operation' >&2; exit 1"


@pytest.mark.cpu_only
def test_sbatch_environment_variables_apply_where_no_key_is_set(cli, gpu_slurm):
    variables = {"SBATCH_ACCOUNT": "scarce", "SBATCH_PARTITION": "lean", "SBATCH_QOS": "normal"}
    variables |= {"SBATCH_TIMELIMIT": "7", "SBATCH_NETWORK": "x", "SBATCH_ARRAY_INX": "0-9"}
    result = cli(*HELD, "cluster.time=9", "hydra.run.dir=run", **variables).expect(0)
    job = gpu_slurm.job(cli.run("run").record["job_id"])
    asked = [job[key] for key in ("Account", "Partition", "QOS", "TimeLimit", "Network")]
    assert asked == ["scarce", "lean", "normal", "00:09:00", "x"]
    assert "ArrayJobId" not in job and "SBATCH_ARRAY_INX is not passed on" in result.out
    cli("cancel", "run").expect(0)
    assert "--partition=lean" in cli("resume", "run", "dry_run=true").expect(0).out


@pytest.mark.parametrize(
    ("setting", "cpus"),
    [("cluster.partition=main", 2), ("cluster.partition=lean", 3), ("cluster.cpus_per_task=1", 1)],
    ids=["a share of the node", "the site's default", "as asked"],
)
@pytest.mark.cpu_only
def test_cpus_per_task_follows_the_node_the_site_or_the_setting(cli, gpu_slurm, setting, cpus):
    script = cli(*HELD, setting, "dry_run=true").expect(0).out
    assert f"#SBATCH --cpus-per-task={cpus}\n" in script and "--gpus-per-node=1" in script


def test_gpu_counts_are_parsed_from_each_sinfo_format():
    listing = "CLUSTER: a\nbig*|64+|3|gpu:a100:4(S:0-1),mps:400\nbig*|8|1|(null)\n"
    listing += "mig|32|2|gpu:1g.5gb:7,gpu:3g.20gb:1\nold|16|1|gpu:2\n"
    assert parse_nodes(listing, None) == [Node(64, 4, 3), Node(8, 0, 1)]
    assert parse_nodes(listing, "mig,old") == [Node(32, 8, 2), Node(16, 2, 1)]


@pytest.mark.matrix
@pytest.mark.cpu_only
def test_when_sinfo_fails_no_hardware_is_guessed(cli, gpu_slurm):
    path = gpu_slurm.with_program("sinfo", "echo 'Unable to contact slurm controller' >&2; exit 1")
    cli(*HELD, PATH=path).refused("Unable to contact", "Say hardware=cuda")
    assert "no GPU is shown" in cli(*HELD, "dry_run=true", PATH=path).expect(0).text
    assert gpu_slurm("squeue", "-h") == ""
    path = gpu_slurm.with_program("sinfo", "echo >> asked; exit 1")
    sweep = ["-m", *HELD, "hardware=cuda", "seed=0,1", "dry_run=true"]
    assert "each GPU gets 4 CPUs" in cli(*sweep, PATH=path).expect(0).out
    assert (cli.folder / "asked").read_text() == "\n" * 3


@pytest.mark.cpu_only
def test_jobs_accepted_despite_an_sbatch_timeout_are_found_and_run(cli, slurm):
    path = slurm.with_program("sbatch", f'$REAL "$@" >/dev/null; {TIMED_OUT}')
    sweep = ["-m", *LINE, "seed=0,1", "cluster=slurm", "cluster.wait=true"]
    assert "submitted jobs" in cli(*sweep, "hydra.sweep.dir=sweep", PATH=path).expect(0).out
    assert [record["state"] for record in slurm.status("sweep")] == ["completed"] * 2


@pytest.mark.matrix
@pytest.mark.cpu_only
def test_job_that_starts_after_an_sbatch_timeout_runs_unless_replaced(cli, slurm):
    path = slurm.with_program("sbatch", f'echo "$1" >> late; {TIMED_OUT}')
    names = ("alone", "replaced")
    commands = [cli.start(*LINE, "cluster=slurm", f"hydra.run.dir={n}", PATH=path) for n in names]
    for command in commands:
        assert "sbatch got no answer" in command.wait().expect(1).err
    cli("resume", "replaced", "cluster=local", "+recipe.poison=1").expect(0)
    before = cli.run("replaced").record
    for script in (cli.folder / "late").read_text().split():
        slurm("sbatch", script)
    slurm.wait()
    assert cli.run("alone").record["state"] == "completed"
    assert cli.run("replaced").record == before


@pytest.mark.cpu_only
def test_sweep_over_the_submit_limit_is_submitted_in_parts(cli, gpu_slurm):
    sweep = [
        "-m",
        *LINE,
        "seed=range(5)",
        "cluster=slurm",
        "hardware=cpu",
        "cluster.account=scarce",
    ]
    recipe = "from tests.recipes import Line\nclass Mine(Line):\n    def prepare(self): print({!r})"
    cli.write("mine.py", recipe.format("as submitted"))
    result = cli(*sweep, "recipe._target_=mine.Mine", "hydra.sweep.dir=sweep").expect(75)
    cli.write("mine.py", recipe.format("edited"))
    assert "3 of 5 jobs are over the site's submit limit" in result.out
    assert [record["state"] for record in gpu_slurm.status("sweep")][2:] == ["stopped"] * 3
    cli("resume", "sweep", "cluster.wait=true").expect(0)
    assert [record["state"] for record in gpu_slurm.status("sweep")] == ["completed"] * 5
    assert "as submitted" in cli.run("sweep/4").log()


@pytest.mark.cpu_only
def test_relative_paths_work_for_a_container_wrapper_and_pythonpath(cli, slurm):
    cli.write("wrap.sh", 'exec "$@"')
    cli.write("../lib/theirs.py", "from tests.recipes import Line")
    job = [*LINE, "recipe._target_=theirs.Line", "cluster=slurm", "cluster.wait=true"]
    job += ["cluster.container='sh wrap.sh'", f"cluster.python={sys.executable}"]
    job += ["+hydra.job.env_set.NEW_INTERPRETER=1"]
    cli(*job, PYTHONPATH=f"../lib:{cli.environment['PYTHONPATH']}").expect(0)


@pytest.mark.cpu_only
def test_squeue_and_scancel_are_sent_to_the_jobs_own_cluster(cli, gpu_slurm):
    cli(*HELD, "+cluster.extra.clusters=sandbox", "hydra.run.dir=run").expect(0)
    assert cli.run("run").record["slurm_cluster"] == "sandbox"
    for name in ("squeue", "scancel"):
        path = gpu_slurm.with_program(name, f'echo {name} "$1" >> asked; exec $REAL "$@"')
    assert "cancelled 1 run" in cli("cancel", "run", PATH=path).expect(0).out
    asked = set((cli.folder / "asked").read_text().splitlines())
    assert asked == {"squeue --clusters=sandbox", "scancel --clusters=sandbox"}


@pytest.mark.cpu_only
def test_moved_run_can_cancel_its_job_and_a_copied_run_cannot(cli, slurm):
    run = slurm.submit("run", *HELD)
    shutil.copytree(run.path, cli.folder / "copy", symlinks=True)
    assert "it is a copy of" in cli("cancel", "copy").expect(0).out
    assert [slurm.status(name)[0]["state"] for name in ("run", "copy")] == ["queued", "stopped"]
    run.path.rename(cli.folder / "moved")
    assert "cancelled 1 run" in cli("cancel", "moved").expect(0).out


@pytest.mark.cpu_only
def test_overrides_of_a_resume_that_never_started_are_kept(cli, slurm):
    run = cli.train("run", *LINE)
    cli("resume", "run", *HELD[2:], "train.steps=9", "optimizer.lr=0.5").expect(0)
    cli("cancel", "run").expect(0)
    cli("resume", "run", "cluster=local", "+recipe.width=3").refused("does not fit")
    assert "keeps its train.steps=9" in cli("resume", "run", "cluster=local").expect(0).out
    assert (run.record["step"], run.record["pending_overrides"]) == (9, None)
    assert "lr: 0.5" in (run.path / ".hydra" / "config.yaml").read_text()


@pytest.mark.matrix
def test_doctor_checks_locks_and_the_time_limit_signal_on_two_nodes(cli, slurm):
    shown = cli("doctor", "cluster=slurm", "strategy=ddp", "precision=32").expect(0).out
    assert "they hold across 2 nodes" in shown and "time limit reached every rank" in shown
    assert "not tested" not in shown


@pytest.mark.cpu_only
def test_doctor_explains_a_job_that_cannot_start(cli, slurm):
    broken = ["cluster=slurm", "strategy=ddp", "precision=32", "cluster.python=/no/python"]
    assert "that they can run this Python" in cli("doctor", *broken).expect(1).out


@pytest.mark.matrix
@pytest.mark.cpu_only
def test_doctor_finds_a_wrapper_that_the_time_limit_signal_kills(cli, slurm):
    cli.write("wrap.sh", '"$@"; echo done')
    wrapped = ["cluster.container='sh wrap.sh'", f"cluster.python={sys.executable}"]
    job = ["cluster=slurm", "strategy=ddp", "precision=32", "hardware.nodes=1", *wrapped]
    assert "must `exec` Python" in cli("doctor", *job).expect(1).out
