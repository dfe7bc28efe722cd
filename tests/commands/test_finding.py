"""`runs`, `diff`, `launcher.runs()`, and `status` and `report` over several folders."""

import csv
import json
import shutil
import sys
from unittest.mock import patch

import pytest
import yaml

import launcher
from launcher.records import index
from launcher.records.study import Study
from tests.reports.test_report import drawn
from tests.support.command import Commands, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.cpu_only]

MINE = "from tests.recipes import Stochastic\n\nclass Mine(Stochastic):\n    version = {}\n"
SHORT = ["recipe=mine", "train.steps=3"]


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """A sweep with seeds, two runs by hand, and one after the code and a config have changed."""
    cli = Commands(tmp_path_factory.mktemp("study"), "cpu")
    cli.write("mine.py", MINE.format(1))
    cli.write("conf/recipe/mine.yaml", "_target_: mine.Mine")
    cli("-m", *SHORT, "optimizer.lr=0.001,0.1", "seed=0,1", "hydra.sweep.dir=outputs/grid").expect(
        0
    )
    cli.write("unrelated.py", "")
    cli.train("outputs/hand/a", *SHORT, "optimizer.lr=1e-1", "seed=2", "train.micro_batch_size=8")
    secret = ["cluster.comment=${oc.env:MY_TOKEN}", "recipe=eventful", "+recipe.event=raise"]
    cli.train("outputs/hand/b", *secret, status=1, MY_TOKEN="s3cr3t-value")
    cli.write("mine.py", MINE.format(22))
    cli.write(
        "conf/recipe/mine.yaml",
        "# @package _global_\nrecipe: {_target_: mine.Mine}\ntrain: {clip_norm: 0.5}",
    )
    cli.train("outputs/later", *SHORT, "optimizer.lr=0.1", "seed=3", "precision=bf16")
    (cli.folder / "outputs/hand/loop").symlink_to(cli.folder / "outputs")
    yield cli
    cli.close()


def listed(cli, *arguments):
    records = json.loads(cli("runs", "--json", *arguments).expect(0).out)
    return [record["folder"].partition("/outputs/")[2] for record in records]


def test_runs_are_listed_once_filtered_and_sorted(project):
    assert listed(project) == ["grid/0", "grid/1", "grid/2", "grid/3", "hand/a", "hand/b", "later"]
    assert listed(project, "state=failed") == ["hand/b"]
    assert (
        listed(project, "train.clip_norm<1") == listed(project, "precision=bf16-mixed") == ["later"]
    )
    assert listed(project, "outputs/grid", "outputs/grid/0", "seed=0") == ["grid/0", "grid/2"]
    assert listed(project, "--before", "1h") == [] != listed(project, "--since", "1h")
    *best, last = listed(project, "--sort", "eval_loss")
    losses = [project.run(f"outputs/{name}").record["metrics"]["eval_loss"] for name in best]
    assert losses == sorted(losses) and last == "hand/b"
    head, row = project("runs", "optimizer.lr>0.01", "seed=2").expect(0).out.splitlines()
    assert "optimizer.lr" in head and row.startswith("outputs/hand/a ")
    project("runs", "optimizer.lrr=1").refused("Did you mean optimizer.lr?")
    project("runs", "state=faild").refused("Did you mean state=failed?")
    project("runs", "--since", "lately").refused("7d")
    project("runs", "absent").refused("does not exist")


def test_runs_needs_no_torch(project):
    script = "import sys, launcher.commands as c; c.main(['runs', 'seed=0']); print(*sys.modules)"
    assert "torch" not in project.shell(sys.executable, "-c", script).expect(0).out.split()


def test_python_gives_the_configs_and_a_table_without_secrets(project):
    runs = launcher.runs(project.folder / "outputs")
    assert [run.config.optimizer.lr for run in runs[:3]] == [0.001, 0.001, 0.1]
    assert runs[5].config["cluster"]["comment"] == "${oc.env:MY_TOKEN}"
    frame = runs.to_pandas()
    assert list(frame["train.clip_norm"]) == [1.0] * 6 + [0.5] and "s3cr3t" not in frame.to_csv()
    assert list(frame["eval_loss"].dropna()) == [
        r.metrics["eval_loss"] for r in runs if not r.error
    ]
    assert (frame["precision"].iloc[-1], frame["state"][5]) == ("bf16", "failed")
    assert launcher.runs(project.folder / "conf").to_pandas().empty


def test_diff_separates_training_from_execution_and_shows_the_code(project):
    out = project("diff", "outputs/hand/a", "outputs/later").expect(0).out
    _, training, execution, code, *_, versions, results = out.split("\n\n")
    assert [line.split() for line in training.splitlines()[2:]] == [
        ["seed", "2", "3"],
        ["train.clip_norm", "1.0", "0.5"],
    ]
    assert "train.micro_batch_size" in execution and "bf16" in execution
    assert "--- A/mine.py" in code and "-    version = 1\n+    version = 22" in out
    assert versions == "Versions: the same" and "eval_loss" in results
    project("diff", "outputs/grid", "outputs/later").refused("is a sweep", "outputs/grid/0")


def test_report_of_several_folders_averages_only_what_is_the_same_training(project):
    folders = ["outputs/grid", "outputs/hand/a", "outputs/later"]
    assert "0.1 " in project("report", *folders, "--to", "paper").expect(0).out
    with (project.folder / "paper/groups.csv").open() as file:
        rows = list(csv.DictReader(file))
    found = [(row["optimizer.lr"], row["train.clip_norm"], row["n"]) for row in rows]
    assert found == [("0.001", "1.0", "2"), ("0.1", "1.0", "3"), ("0.1", "0.5", "1")]
    losses = [project.run(f"outputs/grid/{n}").record["metrics"]["eval_loss"] for n in (0, 1)]
    assert float(rows[0]["eval_loss_mean"]) == pytest.approx(sum(losses) / 2)
    line = drawn(project.folder / "paper")["charts"][0]["lines"][0]
    assert line["spread"] == pytest.approx([float(rows[0]["eval_loss_std"])], rel=1e-3)

    project("report", *folders, "--to", "paper", "--over", "none").expect(0)
    assert len(drawn(project.folder / "paper")["runs"]) == 6
    assert not (project.folder / "paper/groups.csv").exists()
    assert len(json.loads(project("status", "outputs", "--json").out)) == 7
    assert "hand/b" in project("status", "outputs/hand/b", "outputs/later").expect(0).out


def test_cache_of_settings_follows_the_folders(project, tmp_path):
    for number in range(60):
        source = project.folder / "outputs" / ("later" if number % 2 else "hand/b")
        shutil.copytree(source / ".hydra", tmp_path / str(number) / ".hydra")
        shutil.copy(source / "run.json", tmp_path / str(number))

    def settings():
        return index.settings_in(Study.under([str(tmp_path)]))

    first = settings()
    path = tmp_path / "7/.hydra/config.yaml"
    path.write_text(yaml.dump(yaml.safe_load(path.read_text()) | {"seed": 9}))
    shutil.rmtree(tmp_path / "59")
    with patch.object(index, "load_config", wraps=index.load_config) as reads:
        assert settings() == [*first[:7], first[7] | {"seed": 9}, *first[8:59]]
    assert reads.call_count == 1
    for cache in (index.cache_root() / "settings").iterdir():
        cache.write_text("[")
    assert settings()[7]["seed"] == 9


def test_watched_report_follows_a_run_to_its_end(cli):
    cli.write("hold", "")
    held = ["recipe=eventful", "+recipe.hold=hold", "train.steps=900", "train.log_every=1"]
    training = cli.start(*held, "hydra.run.dir=run")
    wait_until(cli.run("run").step)
    watching = cli.start("report", "run", "--watch")
    wait_until(lambda: "keeping" in watching.printed())
    page = drawn(cli.folder / "run")
    assert page["reload"] and wait_until(
        lambda: drawn(cli.folder / "run")["charts"] != page["charts"]
    )
    cli("cancel", "run").expect(0)
    training.wait()
    watching.wait().expect(0)
    assert drawn(cli.folder / "run")["reload"] is None
    assert "cancelled" in (cli.folder / "run/summary.csv").read_text()


def test_values_from_the_environment_are_compared_and_never_shown(cli):
    tagged = ["recipe=eventful", "+recipe.event=${oc.env:T}", "train.steps=1"]
    cli("-m", *tagged, "seed=0,1", "hydra.sweep.dir=outputs/a", T="s3cr3t-one").expect(0)
    cli.train("outputs/b", *tagged, "seed=2", T="s3cr3t-two")
    (cli.folder / "outputs/a/1").rename(cli.folder / "outputs/a/best")
    out = cli("report", "outputs").expect(0).out + cli("diff", "outputs/a/0", "outputs/b").out
    assert "${oc.env:T} (1)  2 " in out and "${oc.env:T} (1)  ${oc.env:T} (2)" in out
    assert "s3cr3t" not in out + (cli.folder / "outputs/report.html").read_text()
    cli("report", "outputs", "--to", "outputs/b/run.json/x").refused("--to DIR")
