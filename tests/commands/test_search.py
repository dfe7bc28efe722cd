"""A search is one experiment, which can be cancelled and resumed."""

import json
import signal
import time

import pytest

from tests.commands.test_sweep import LINE, states
from tests.recipes import Line
from tests.support.command import wait_until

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


def test_search_maximises_with_monitor_mode_max(cli):
    upward = ["train.monitor_mode=max", "optimizer.lr=interval(0.001,0.1)"]
    cli(*SEARCH, *upward, "hydra.sweeper.n_trials=2").expect(0)
    found = (cli.folder / "sweep/optimization_results.yaml").read_text()
    assert f"best_value: {max(loss for _, loss in trials(cli))}" in found
