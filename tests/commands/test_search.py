"""A search is one experiment, which can be cancelled and resumed."""

import itertools
import json
import shutil
import signal
import statistics
import time

import optuna
import pytest
import yaml

from launcher import context
from tests.commands.test_sweep import LINE, states
from tests.recipes import Line
from tests.reports.test_report import drawn
from tests.support.command import wait_until
from tests.support.results import assert_identical

pytestmark = pytest.mark.slow

UNSEEDED = ["-m", *LINE, "hydra/sweeper=optuna"]
SEARCH = [*UNSEEDED, "hydra.sweeper.sampler.seed=0"]
MINE = """
import time, pathlib
from hydra.core.hydra_config import HydraConfig
from tests.recipes import Line

class Mine(Line):
    def loss(self, model, batch):
        import helper
        print("helper", helper.WORD, "width", self.width)
        if HydraConfig.get().job.num == 2 and self.step > 1 and pathlib.Path("hold").exists():
            time.sleep(0.5)
        return super().loss(model, batch)
"""
SPACE = ["recipe=mine", "train.steps=40", "optimizer.lr=interval(0.001,0.1)"]
SPACE += ["hydra.sweeper.n_trials=5", "hydra.sweeper.n_jobs=1"]
SPACE += ["hydra.sweeper.sampler.n_startup_trials=2"]  # so that later trials follow from results


def test_search_minimises_the_evaluation_loss_despite_failed_trials(cli):
    space = ["optimizer.lr=tag(log,interval(1e-4,1e-1))", "+recipe.event=choice(raise,none)"]
    trials = ["hydra.sweeper.n_trials=8", "hydra.sweeper.n_jobs=2", "precision=choice(32,16)"]
    result = cli(*SEARCH, "recipe=eventful", *space, *trials, "train.steps=12").expect(0)
    records = json.loads(cli("status", "sweep", "--json").out)
    assert len(records) == 8 and set(states(cli)) == {"completed", "failed"}
    best = min(r["metrics"]["eval_loss"] for r in records if r["state"] == "completed")
    found = (cli.folder / "sweep/optimization_results.yaml").read_text()
    assert f"best_value: {best}" in found and "best: job" in result.out


@pytest.mark.cpu_only
def test_search_of_a_mistyped_key_is_refused(cli):
    cli(*SEARCH, "optimizer.lrr=interval(0,1)").refused("Did you mean optimizer.lr?")


def write_project(cli, word, width):
    cli.write("mine.py", MINE)
    cli.write("helper.py", f"WORD = {word!r}")
    cli.write("conf/recipe/mine.yaml", f"_target_: mine.Mine\nwidth: {width}")


def start_until_the_third_trial(cli, *search):
    write_project(cli, "first", 8)
    cli.write("hold", "")
    command = cli.start(*search, *SPACE)
    wait_until(lambda: cli.run("sweep/2").step())
    write_project(cli, "edited", 9)
    return command


def trials(cli, folder="sweep"):
    records = json.loads(cli("status", folder, "--json").out)
    rates = [next(o for o in record["overrides"] if "lr=" in o) for record in records]
    return list(zip(rates, (record["metrics"]["eval_loss"] for record in records), strict=True))


def assert_one_experiment(cli, count):
    assert states(cli) == ["completed"] * count
    logs = "".join(cli.run(f"sweep/{job}").log() for job in range(count))
    assert {line for line in logs.splitlines() if "helper" in line} == {"helper first width 8"}


@pytest.mark.matrix
def test_later_trials_are_unaffected_by_code_edits_or_a_cancelled_trial(cli):
    command = start_until_the_third_trial(cli, *SEARCH)
    cli("resume", "sweep").refused("still running")
    cli("cancel", "sweep/2").expect(0)
    command.wait().expect(0)
    assert states(cli) == ["completed", "completed", "cancelled", "completed", "completed"]
    (cli.folder / "hold").unlink()
    cli("resume", "sweep/2").expect(0)
    assert_one_experiment(cli, 5)

    cli("resume", "sweep", "optimizer.lr=0.5").refused("is what the search varies")
    cli("resume", "sweep", "train.steps=5").refused("a trial has refused train.steps=5")
    cli("resume", "sweep", "hydra.sweeper.n_trials=6").expect(0)
    assert cli.run("sweep/5").record["step"] == 40
    cli.write("sweep/.launcher/search.json", "")
    for command in ("status", "cancel"):
        assert "search.json" in cli(command, "sweep").expect(0).err


class SlowToExport(Line):
    def export(self, model, folder):
        (folder / "exporting").touch()
        time.sleep(1)


def test_ctrl_c_ends_a_search_even_if_the_trial_completes(cli):
    search = [*SEARCH, f"recipe._target_={__name__}.SlowToExport", "hydra.sweeper.n_jobs=1"]
    command = cli.start(*search, "hydra.sweeper.n_trials=2", "optimizer.lr=interval(0.001,0.1)")
    wait_until((cli.folder / "sweep/0/exporting").exists)
    command.signal(signal.SIGINT)
    command.wait().expect(75)
    assert states(cli) == ["completed"]


@pytest.mark.matrix(but=["kill"])
@pytest.mark.parametrize("how", ["cancel", "kill"])
def test_resumed_search_matches_an_uninterrupted_one(cli, how):
    command = start_until_the_third_trial(cli, *UNSEEDED)
    if how == "cancel":
        assert "cancelled the search and 1 run" in cli("cancel", "sweep").expect(0).out
        assert "continue: " in command.wait().expect(75).out
    else:
        command.signal(signal.SIGKILL)
        command.wait()
    assert "is not running; 3 of 5 trials begun" in cli("status", "sweep").out
    (cli.folder / "hold").unlink()
    cli("resume", "sweep", "train.log_evry=2").refused("Did you mean train.log_every?")
    assert "best: job" in cli("resume", "sweep", "train.log_every=2").expect(0).out
    assert_one_experiment(cli, 5)

    write_project(cli, "first", 8)
    seed = json.loads((cli.folder / "sweep/.launcher/search.json").read_text())["overrides"][-1]
    cli(*UNSEEDED, *SPACE, seed, "hydra.sweep.dir=whole").expect(0)
    assert trials(cli) == trials(cli, "whole")
    cli("resume", "sweep", "hydra.sweeper.n_trials=6").expect(0)
    assert trials(cli)[:-1] == trials(cli, "whole")


def test_search_goes_by_the_objective_that_its_trials_have(cli):
    cli.train("base", "recipe=line", "train.steps=2", "train.monitor_mode=max")
    upward = ["checkpoint.load=base", "optimizer.lr=interval(0.001,0.1)"]
    cli(*SEARCH, *upward, "hydra.sweeper.n_trials=2").expect(0)
    cli("resume", "sweep", "train.monitor_mode=min").refused("looks for the max of eval_loss")
    found = (cli.folder / "sweep/optimization_results.yaml").read_text()
    assert f"best_value: {max(loss for _, loss in trials(cli))}" in found


def records(cli):
    return json.loads(cli("status", "sweep", "--json").expect(0).out)


class Held(Line):
    """The first trial lasts until the fourth has begun."""

    def prepare(self):
        if context.folder.name == "0":
            wait_until((context.folder.parent / "3").exists)


def test_trial_starts_as_soon_as_any_has_ended_and_no_sooner(cli):
    trials = [
        "hydra.sweeper.n_trials=4",
        "hydra.sweeper.n_jobs=2",
        "optimizer.lr=interval(0.01,0.1)",
    ]
    cli(*SEARCH, f"recipe._target_={__name__}.Held", *trials).expect(0)
    _, *others = records(cli)
    assert all(a["ended"] <= b["created"] for a, b in itertools.pairwise(others))


RATES = ["optimizer.lr=0.05,0.01,0.003,0.001,0.0003", "hydra/sweeper/sampler=grid"]
EVALUATED = ["train.steps=12", "train.eval_every=3"]


@pytest.mark.matrix(but=["asha"])
@pytest.mark.parametrize("rule", ["asha", "median"])
def test_pruned_trial_ends_at_an_evaluation_and_can_be_continued_exactly(cli, rule):
    two_ranks = [*EVALUATED, "hardware.devices=2"]
    storage = ["hydra.sweeper.storage=sqlite:///trials.db", "hydra.sweeper.study_name=mine"]
    out = cli(*SEARCH, *RATES, *two_ranks, *storage, f"hydra.sweeper.pruner={rule}").expect(0).out
    pruned = [record for record in records(cli) if record["state"] == "pruned"]
    assert pruned and {record["step"] for record in pruned} == {3}
    assert "optimizer.lr=0.05" in out.splitlines()[-1]
    (chart,) = drawn(cli.folder / "sweep")["effects"]
    assert (chart["name"], chart["logX"], len(chart["x"])) == ("optimizer.lr", True, 5)
    assert sum(point["note"] == "1 pruned" for point in chart["points"]) == len(pruned)

    cli("resume", "sweep").expect(0)
    study = optuna.load_study(study_name="mine", storage=f"sqlite:///{cli.folder}/trials.db")
    assert [trial.state.name[:6].lower() for trial in study.trials] == [s[:6] for s in states(cli)]
    run = cli.run(pruned[0]["folder"])
    assert run.record["state"] == "pruned" and not (run.path / "model.safetensors").exists()
    cli("resume", run.path).expect(0)
    assert_identical(run.weights, cli.train("whole", *pruned[0]["overrides"]).weights)


@pytest.mark.cpu_only
def test_trial_is_the_mean_over_its_seeds_which_are_pruned_together(cli):
    search = [*SEARCH, *RATES, *EVALUATED, "recipe=stochastic", "seed=0,1"]
    cli(*search, "hydra.sweeper.pruner=asha", "hydra.sweeper.n_trials=4").expect(0)
    trials = list(zip(*[iter(records(cli))] * 2, strict=True))
    endings = {tuple((job["state"], job["step"]) for job in trial) for trial in trials}
    assert endings == {(("completed", 12),) * 2, (("pruned", 3), ("pruned", 0))}
    means = [
        statistics.mean(job["metrics"]["eval_loss"] for job in t) for t in trials if t[1]["step"]
    ]
    results = yaml.safe_load((cli.folder / "sweep/optimization_results.yaml").read_text())
    assert results["best_value"] == pytest.approx(min(means))

    before = records(cli)
    shutil.rmtree(cli.folder / "sweep/1")
    cli("resume", "sweep", "hydra.sweeper.n_trials=9").expect(0)
    after = records(cli)
    assert len({job["overrides"][0] for job in after}) == len(after) // 2 == 5
    assert after[1]["metrics"]["eval_loss"] == before[1]["metrics"]["eval_loss"]


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    ("override", "phrase"),
    [
        ("hydra.sweeper.pruner=asha", "Set train.eval_every"),
        ("hydra.sweeper.pruner=hyperband", "median"),
        ("optimizer.lr=tag(log,interval(0,1))", "keep it above 0"),
        ("hydra/sweeper/sampler=grid", "no list of values"),
    ],
)
def test_bad_search_is_refused_and_leaves_nothing(cli, override, phrase):
    cli(*SEARCH, "optimizer.lr=interval(0,1)", override).refused(phrase)
    assert not (cli.folder / "sweep").exists()
