"""What a Hydra user expects of a Hydra application."""

import json
import logging
import os

import pytest
from hydra.core.hydra_config import HydraConfig
from hydra.experimental.callback import Callback
from hydra.utils import get_original_cwd
from omegaconf import OmegaConf

from tests import recipes

pytestmark = pytest.mark.slow

LINE = ["recipe=line", "train.steps=2"]
TIMES = "import omegaconf\n"
TIMES += "omegaconf.OmegaConf.register_new_resolver('times', lambda a, b: a * b)\n"


class Hydrated(recipes.Line):
    def __init__(self, tag: str = "", tags: list[str] = (), rate: float = 0.0):
        super().__init__()
        job = HydraConfig.get()
        self.seen = {"tag": tag, "tags": tags, "rate": rate, "cwd": get_original_cwd()}
        self.seen |= {"folder": job.runtime.output_dir, "num": job.job.get("num")}
        self.seen |= {"mode": job.mode and job.mode.name, "strategy": job.runtime.choices.strategy}

    def check(self):
        assert self.seen["folder"]

    def prepare(self):
        logging.getLogger("mine").info("worth knowing")
        logging.getLogger("mine").debug("in detail")

    def export(self, model, folder):
        (folder / "seen.json").write_text(json.dumps(self.seen))


HYDRATED = [*LINE, f"recipe._target_={__name__}.Hydrated"]


def seen(run):
    return json.loads((run.path / "seen.json").read_text())


def test_logging_goes_to_the_rank_log_and_follows_hydra_verbose(cli):
    run = cli.train("run", *HYDRATED)
    assert "[mine][INFO] - worth knowing" in run.log() and "in detail" not in run.log()
    cli("resume", "run", "train.steps=3", "hydra.verbose=mine").expect(0)
    assert "[mine][DEBUG] - in detail" in run.log()
    assert "in detail" in cli.train("verbose", *HYDRATED, "hydra.verbose=true").log()


def test_each_job_has_its_own_hydra_config_also_in_a_new_interpreter(cli):
    fresh = "+hydra.job.env_set.MINE=1"
    cli("-m", *HYDRATED, "strategy=ddp,single", fresh, "hydra.sweep.dir=sweep").expect(0)
    for number, strategy in enumerate(["ddp", "single"]):
        run = cli.run(f"sweep/{number}")
        expected = {"folder": str(run.path), "num": number, "strategy": strategy}
        assert seen(run).items() >= {**expected, "mode": "MULTIRUN", "cwd": str(cli.folder)}.items()


class Noting(Callback):
    def on_run_start(self, config, **_):
        print("callback: run", config.train.steps)

    def on_run_end(self, config, job_return, **_):
        print("callback: run ended", job_return.status.name)

    def on_multirun_start(self, config, **_):
        print("callback: sweep")

    def on_multirun_end(self, config, **_):
        print("callback: sweep ended")

    def on_job_start(self, config, **_):
        print("callback: job", config.seed, HydraConfig.get().runtime.output_dir[-1])

    def on_job_end(self, config, job_return, **_):
        print("callback: job ended", config.seed, "eval_loss" in job_return.return_value)


def test_hydra_callbacks_run_in_the_command_process(cli):
    def calls(*arguments):
        lines = cli(*arguments).expect(0).out.splitlines()
        return [line.removeprefix("callback: ") for line in lines if line.startswith("callback")]

    mine = [*LINE, f"+hydra.callbacks.mine._target_={__name__}.Noting"]
    one = ["job 0 n", "job ended 0 True", "run ended COMPLETED"]
    assert calls(*mine, "hydra.run.dir=run") == ["run 2", *one]
    assert calls("resume", "run", "train.steps=3") == ["run 3", *one]
    jobs = ["job 5 0", "job ended 5 True", "job 6 1", "job ended 6 True"]
    assert calls("-m", *mine, "seed=5,6") == ["sweep", *jobs, "sweep ended"]
    assert calls(*mine, "dry_run=true") == []


@pytest.mark.matrix(but=["mine.py"])
@pytest.mark.parametrize("home", ["mine.py", "hydra_plugins/resolvers.py"])
@pytest.mark.matrix
def test_custom_resolver_works_in_settings_schedule_and_run_dir(cli, home):
    cli.write("mine.py", "from tests.recipes import Line\n")
    cli.write(home, TIMES + "from tests.recipes import Line\n" * (home == "mine.py"))
    settings = {
        "optimizer": {"lr": "${times:0.0001,${train.batch_size}}"},
        "scheduler": {"warmup_steps": "${times:0.5,${total_steps:}}"},
        "hydra": {"run": {"dir": "run-${times:2,3}"}, "job": {"env_set": {"NEW": "interpreter"}}},
    }
    cli.write("conf/experiment/scaled.yaml", json.dumps(settings))
    arguments = ["recipe=line", "recipe._target_=mine.Line", "train.epochs=4", "train.log_every=1"]
    cli.fresh("experiment=scaled", *arguments).expect(0)
    assert cli.run("run-6").column("lr")[:2] == pytest.approx([0.0016, 0.0032])


@pytest.mark.cpu_only
def test_unknown_resolver_is_refused_with_where_to_register_it(cli):
    cli("optimizer.lr=${times:1,2}").refused("no resolver called times", "hydra_plugins/")


def test_custom_key_may_be_used_only_in_the_run_dir(cli):
    cli(*LINE, "+name=first", "hydra.run.dir=runs/${name}").expect(0)
    cli("resume", "runs/first", "train.steps=3").expect(0)
    assert OmegaConf.load(cli.folder / "runs/first/.hydra/config.yaml").name == "first"
    cli("resume", "runs/first", "train.steps=4", "name=second").refused("cannot change name")
    cli("resume", "runs/first", "train.steps=4", "+precison=16").refused("Did you mean precision?")


def test_a_group_may_be_null(cli):
    nulls = "defaults:\n- override /logger: null\n- override /recipe: null\n"
    cli.write("conf/experiment/bare.yaml", nulls + "recipe: {_target_: tests.recipes.Line}")
    assert cli.train("run", "experiment=bare", "train.steps=2").record["recipe"] == "custom"
    cli("resume", "run", "train.steps=3").expect(0)
    cli("~scheduler").refused("no scheduler is chosen")
    cli("~train.clip_norm").refused("changed, but not removed")


def test_number_for_a_text_argument_keeps_its_spelling(cli):
    run = cli.train(
        "run", *HYDRATED, "+recipe.tag=1.10", "+recipe.tags=[1e3,1.1,1.10]", "+recipe.rate=1.10"
    )
    cli("resume", "run", "train.steps=3").expect(0)
    assert seen(run).items() >= {"tag": "1.10", "tags": ["1e3", "1.1", "1.10"], "rate": 1.1}.items()

    cli.write("conf/experiment/tagged.yaml", "version: 2.50\nrecipe:\n  tag: ${version}")
    assert seen(cli.train("file", *HYDRATED, "experiment=tagged"))["tag"] == "2.50"
    cli("-m", *HYDRATED, "+recipe.tag=1.1,1.10", "hydra.sweep.dir=sweep").expect(0)
    assert [seen(cli.run(f"sweep/{job}"))["tag"] for job in (0, 1)] == ["1.1", "1.10"]


@pytest.mark.cpu_only
def test_a_search_for_the_highest_loss_is_refused(cli):
    search = ["-m", *LINE, "hydra/sweeper=optuna", "optimizer.lr=interval(0,1)"]
    cli(*search, "hydra.sweeper.direction=maximize").refused("worst run", "direction=minimize")


class Configuring(recipes.Line):
    def prepare(self):
        logging.basicConfig(filename="mine.log", level=logging.DEBUG)
        logging.debug("mine is %s", os.environ["MINE"])


def test_resume_keeps_recipe_logging_and_the_original_env_set(cli):
    recipe = [*LINE, f"recipe._target_={__name__}.Configuring"]
    cli.train("run", *recipe, "+hydra.job.env_set.MINE=${oc.env:THEN}", THEN="kept")
    cli("resume", "run", "train.steps=3").expect(0)
    assert (cli.folder / "mine.log").read_text().count("mine is kept") == 2


@pytest.mark.cpu_only
def test_optuna_grid_includes_the_last_value_of_a_range(cli):
    grid = ["hydra/sweeper=optuna", "hydra/sweeper/sampler=grid", "hydra.sweeper.n_jobs=1"]
    cli("-m", *LINE, *grid, "seed=range(0,5,2)", "hydra.sweep.dir=search").expect(0)
    configs = (cli.folder / "search").glob("*/.hydra/config.yaml")
    assert sorted(OmegaConf.load(path).seed for path in configs) == [0, 2, 4]
