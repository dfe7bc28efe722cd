"""`extend` and `rerun` use the earlier runs' config, code and data, whatever has changed since."""

import json
import shutil

import pytest

import launcher
from tests.support.results import assert_identical
from tests.support.server import RELEASED

pytestmark = pytest.mark.slow

MINE = """
from pathlib import Path
from tests.recipes import Stochastic

class Mine(Stochastic):
    def __init__(self, data, shift, offset, out):
        super().__init__()
        self.data, self.shift, self.offset, self.out = data, shift, offset, out

    def prepare(self):
        Path(self.out).write_text(str(self.shift))

    def loss(self, model, batch):
        losses = super().loss(model, batch)
        return (losses["loss"] if isinstance(losses, dict) else losses) * FACTOR + self.offset

FACTOR = {}
"""
CONFIG = """
_target_: mine.Mine
data: data.txt
shift: ${seed}
offset: ${oc.decode:${oc.env:OFFSET,0}}
out: ${hydra:runtime.output_dir}/shift.txt
"""
SHORT = ["recipe=mine", "train.steps=3", "optimizer=sgd"]


@pytest.fixture
def project(cli):
    cli.write("mine.py", MINE.format(0.1))
    cli.write("data.txt", "first")
    cli.write("conf/recipe/mine.yaml", CONFIG)
    return cli


def move_on(cli):
    cli.write("mine.py", "raise SystemExit('this code has moved on')")
    cli.write("conf/recipe/mine.yaml", "_target_: other.Other")


def jobs(cli, folder="sweep"):
    return json.loads(cli("status", folder, "--json").expect(0).out)


def test_extended_sweep_is_the_sweep_that_had_all_values_from_the_start(project):
    cli = project
    cli("-m", *SHORT, "optimizer.lr=0.1,0.01", "seed=0,1", "hydra.sweep.dir=whole", OFFSET="5")
    cli("-m", *SHORT, "optimizer.lr=0.1", "hydra.sweep.dir=sweep", OFFSET="5").expect(0)
    before = cli.run("sweep/0").record
    move_on(cli)
    more = ["seed=0,1", "optimizer.lr=1e-2,1e-1"]
    assert "dry run" in cli("extend", "sweep", *more, "dry_run=true").expect(0).out
    out = cli("extend", "sweep", *more, "train.log_every=2").expect(0).out
    assert "adding 3 jobs to 1" in out and "mine.py" in out and cli.run("sweep/0").record == before
    for job in range(4):
        extended, whole = cli.run(f"sweep/{job}"), cli.run(f"whole/{job}")
        assert_identical(extended.weights, whole.weights)
        assert extended.record["metrics"]["loss"] == whole.record["metrics"]["loss"]
        assert (extended.path / "shift.txt").read_text() == str(job % 2)
    assert (cli.folder / "sweep/groups.csv").read_text() == (
        cli.folder / "whole/groups.csv"
    ).read_text()
    assert "has all those jobs" in cli("extend", "sweep", "seed=1").expect(0).out

    out = cli("extend", "sweep", "recipe.offset=0", "dry_run=true").expect(0).out
    assert "adding 4 jobs" in out, "today's default is a new value for a sweep that had another"
    cli("extend", "sweep", "train.stepz=1").refused("Did you mean train.steps?")
    cli("extend", "sweep/0", "seed=1").refused("not a sweep", "rerun")
    assert len(jobs(cli)) == 4
    cli.write("data.txt", "second")
    cli("extend", "sweep", "seed=2").expect(2)
    assert "recipe.data has other contents" in jobs(cli)[-1]["error"]


@pytest.mark.matrix
@pytest.mark.cpu_only
def test_new_jobs_get_what_all_were_resumed_with_and_not_what_one_was(cli):
    cli("-m", "recipe=line", "train.epochs=2", "seed=0,1", "hydra.sweep.dir=sweep").expect(0)
    cli("resume", "sweep", "train.steps=3").expect(0)
    out = cli("extend", "sweep", "seed=2").expect(0).out
    assert "was resumed with train.steps=3 at step 2" in out
    assert (cli.folder / "sweep/groups.csv").read_text().startswith("resumes,n,")
    cli("resume", "sweep/0", "train.steps=5", "train.clip_norm=0.5").expect(0)
    cli("extend", "sweep", "seed=3").expect(0)
    assert [job["step"] for job in jobs(cli)] == [5, 3, 3, 3]
    assert "clip_norm: 1.0" in (cli.folder / "sweep/3/.hydra/config.yaml").read_text()


@pytest.mark.cpu_only
def test_sweep_of_a_release_is_extended_with_its_old_arithmetic(cli):
    shutil.copytree(RELEASED / "sweep", cli.folder / "sweep")
    for job in (1, 2):  # whose events would interrupt their new seeds
        shutil.rmtree(cli.folder / f"sweep/{job}")
    out = cli("extend", "sweep", "seed=1").expect(0).out
    assert "no copy of its code" in out and len(jobs(cli)) == 4
    assert "exact_means: false" in (cli.folder / "sweep/4/.hydra/config.yaml").read_text()


def test_rerun_gives_the_old_result_and_needs_the_old_folder_no_longer(project):
    cli = project
    old = cli.train("old", *SHORT, "seed=3", OFFSET="5")
    weights, packages = old.weights, old.path / "packages.txt"
    packages.write_text(packages.read_text().replace("numpy==", "gone==1\nnumpy==0."))
    (old.path / "shift.txt").write_text("kept")
    move_on(cli)
    out = cli("rerun", "old", "hydra.run.dir=new").expect(0).out
    assert "exactly the result of old" in out and "gone 1 -> (none), numpy 0." in out
    assert_identical(cli.run("new").weights, weights)
    assert [(run / "shift.txt").read_text() for run in (old.path, cli.folder / "new")] == [
        "kept",
        "3",
    ]

    shutil.rmtree(old.path)
    cli("resume", "new", "train.steps=4").expect(0)
    cli("rerun", "new", "hydra.run.dir=new").refused("already holds a run")
    cli.write("data.txt", "second")
    cli("rerun", "new").refused("recipe.data has other contents", "check_data=false")
    out = cli("rerun", "new", "checkpoint.check_data=false", "seed=4").expect(0).out
    assert "was resumed with train.steps=4 at step 3" in out and "new had loss" in out


@pytest.mark.matrix
def test_rerun_of_a_sweep_is_a_sweep(project):
    project("-m", *SHORT, "seed=0,1", "hydra.sweep.dir=sweep").expect(0)
    move_on(project)
    project("rerun", "sweep", "hydra.sweep.dir=again").expect(0)
    project("rerun", "sweep", "seed=7").refused("is what the sweep varies")
    assert "adding 1 job" in project("extend", "again", "seed=2", "dry_run=true").out
    assert [job["rerun_of"][-7:] for job in jobs(project, "again")] == ["sweep/0", "sweep/1"]
    assert_identical(project.run("again/1").weights, project.run("sweep/1").weights)


@pytest.mark.cpu_only
def test_each_option_keeps_its_own_values_and_the_starting_weights_must_be_the_same(cli):
    def write_options(size):
        for name, own in (("p", 28), ("q", size)):
            cli.write(f"more/recipe/{name}.yaml", f"_target_: tests.recipes.Line\nsize: {own}")

    write_options(20)
    cli.train("base", "recipe=line", "train.steps=1")
    sweep = ["recipe=p,q", "train.steps=1", "checkpoint.init_from=base", "hydra.sweep.dir=sweep"]
    cli("-m", "--config-dir", "more", *sweep).expect(0)
    write_options(64)
    cli("extend", "sweep", "seed=1").expect(0)
    assert [run.config.recipe.size for run in launcher.runs(cli.folder / "sweep")] == [
        28,
        20,
        28,
        20,
    ]
    cli("resume", "base", "train.steps=2").expect(0)
    cli("rerun", "sweep/0").refused("checkpoint.init_from has other contents")
