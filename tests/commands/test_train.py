"""The training command: its arguments, its errors, and a user's own project."""

import importlib.metadata
import sys

import pytest
import yaml

from launcher.base.libraries import installed_version

RECIPE = """
import torch
from launcher import Recipe

class Mine(Recipe):
    def __init__(self, size: int = 8):
        self.size = size
    def model(self):
        return torch.nn.Linear(2, 1)
    def train_data(self):
        return torch.ones(self.size, 2)
    def loss(self, model, batch):
        print("chatter")
        return model(batch).square().mean()
"""


@pytest.mark.slow
@pytest.mark.gpu_only
def test_main_job_runs_on_gpus_from_a_new_interpreter(cli):
    main = ["strategy=colossalai", "precision=16", "hardware=cuda", "hardware.devices=2"]
    short = ["train.steps=3", "recipe.eval_characters=256", "recipe.sample_characters=4"]
    result = cli.fresh(*main, *short, "hydra.run.dir=run").expect(0)
    record = cli.run("run").record
    assert (record["state"], record["compute_dtype"]) == ("completed", "float16")
    assert record["plugins"]["hardware"].endswith("CUDA") and result.err == ""


@pytest.mark.slow
@pytest.mark.parametrize("devices", [1, 2])
def test_main_job_trains_with_colossalai_in_fp16(cli, devices):
    arguments = ["strategy=colossalai", "precision=16", f"hardware.devices={devices}"]
    result = cli(*arguments, "train.steps=80", "optimizer.lr=3e-3", "hydra.run.dir=run").expect(0)
    run = cli.run("run")
    record = run.record
    assert (record["strategy"], record["world_size"]) == ("colossalai", devices)
    assert (record["compute_dtype"], record["master_dtype"]) == ("float16", "float32")
    assert record["plugins"]["engine_precision"].endswith("ColossalAIPrecision")
    assert record["metrics"]["eval_loss"] < 0.7 * run.column("loss")[0]
    assert len((run.path / "sample.txt").read_text()) > 400
    assert len(list((run.path / "logs").iterdir())) == devices
    assert "computing in float16" in result.out and result.out.endswith("results: run\n")
    assert result.err == "" and "\x1b" not in result.out


@pytest.mark.parametrize(
    ("arguments", "phrase"),
    [
        ("precison=16", "Did you mean precision?"),
        ("+precison=16", "Did you mean precision?"),
        ("precision=8", "bf16"),
        ("strategy=colosalai", "Did you mean strategy=colossalai?"),
        ("optimizer.lr=1e-3x", "must be a number"),
        ("train.batch_size=0", "at least 1"),
        ("train.steps='2'", "train.steps='2' is not valid: it must be a whole number"),
        ("train.batchsize=3", "Did you mean train.batch_size?"),
        ("+strategy.static=true", "Did you mean strategy.static_graph?"),
        ("recipe.text=absent.txt", "no such file"),
        ("checkpoint.load=absent", "does not exist"),
        ("hardware=hpu", "Intel Gaudi"),
        ("hardware=cuda hardware.devices=999", "this machine has"),
        ("strategy=single hardware.devices=2", "Use strategy=ddp"),
        ("strategy=colossalai_gemini", "Use precision=16 or precision=bf16"),
        ("optimizer=custom", "optimizer._target_"),
        ("recipe._target_=absent.Mine", "no module absent"),
        ("experiment=shakespeare", "recipe.text"),
        ("precision=32,16", "add -m"),
        ("-m seed=range(1000000000)", "1,000,000,000 jobs"),
        ("-m seed=shuffle(range(1000000000))", "1,000,000,000 jobs"),
        ("-m seed=sort(range(1000000000))", "1,000,000,000 jobs"),
        ("+a=" + "[" * 500 + "]" * 500, "nested deeper"),
        ("stauts", "Did you mean status?"),
        ("status", "no run under"),
    ],
    ids=lambda value: value[:40],
)
@pytest.mark.cpu_only
def test_invalid_arguments_are_refused_with_a_short_message(cli, arguments, phrase):
    result = cli(*arguments.split()).refused(phrase)
    assert len(result.err.splitlines()) <= 4
    assert not (cli.folder / "outputs").exists()


def without_engines():
    real = importlib.metadata.version
    installed_version.cache_clear()
    engines = ("deepspeed", "colossalai")
    importlib.metadata.version = lambda name: real("absent" if name in engines else name)


@pytest.mark.parametrize("engine", ["deepspeed", "colossalai"])
@pytest.mark.cpu_only
def test_missing_engine_gets_its_install_command(cli, engine):
    cli(f"strategy={engine}", prepare=without_engines).refused("pip install", engine)


@pytest.mark.parametrize("argument", ["--help", "status", "precision=8", "train.step=1"])
@pytest.mark.cpu_only
def test_help_status_and_argument_errors_do_not_import_torch(cli, argument):
    result = cli.shell(sys.executable, "-X", "importtime", "-m", "launcher", argument)
    assert result.status in (0, 2) and "launcher.base.errors" in result.err
    assert "| torch\n" not in result.err and " torch._C\n" not in result.err


def test_users_own_recipes_and_configs_are_found_without_a_flag(cli):
    cli.write("recipes/mine.py", RECIPE)
    cli.write("conf/recipe/mine.yaml", "_target_: recipes.mine.Mine\r\n".encode("utf-16"))
    cli.write("conf/config.yaml", "belongs: to another program")
    cli.write("conf/optimizer/adamw.yaml", "_target_: torch.optim.AdamW\nlr: 0.25")
    experiment = "defaults:\n- override /precision: 16\n- override /recipe: mine\ntrain: {steps: 2}"
    cli.write("conf/experiment/half.yaml", experiment)
    result = cli("experiment=half", "hydra.run.dir=run", PYTHONPATH=str(cli.folder)).expect(0)
    run = cli.run("run")
    assert (run.record["precision"], run.column("lr")[0]) == ("16", 0.25)
    assert "chatter" in run.log() and "chatter" not in result.text


@pytest.mark.cpu_only
def test_error_in_the_users_code_shows_its_traceback(cli):
    cli.write("mine.py", "import absent_library\n" + RECIPE)
    cli.write("conf/recipe/mine.yaml", "_target_: mine.Mine")
    result = cli.fresh("recipe=mine").expect(1)
    assert 'mine.py", line 1' in result.err and "absent_library" in result.err


@pytest.mark.cpu_only
def test_hydras_own_flags_work(cli):
    config = yaml.safe_load(cli("precision=16", "--cfg", "job").expect(0).out)
    assert config["precision"]["dtype"] == "float16"
    assert "colossalai_gemini" in cli("--help").expect(0).out
    assert cli("--version").expect(0).out.startswith("launcher 0.")


@pytest.mark.cpu_only
def test_key_that_does_not_apply_gets_a_notice(cli):
    result = cli("-m", "precision=32,16", "precision.initial_scale=1024", "dry_run=true").expect(0)
    assert result.out.count("precision.initial_scale does not apply to precision=32") == 1
    assert not (cli.folder / "outputs").exists()
