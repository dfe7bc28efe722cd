"""A project laid out as lightning-hydra-template, against its own script on Lightning's Trainer."""

import json
import shutil

import lightning
import pytest
import torch

import launcher
from launcher.config.compose import Composer
from launcher.config.resolving import resolve
from launcher.records.plan import leaves
from tests.lightning.projects import TEMPLATE, Stored, on_lightning
from tests.support.cells import engines, over
from tests.support.results import assert_identical, update_error

pytestmark = pytest.mark.slow

PROJECT = ["--config-dir", "configs", "recipe=lightning"]
EMA = "+callbacks.ema={_target_:lightning.pytorch.callbacks.EMAWeightAveraging,decay:0.8}"
needs_ema = pytest.mark.skipif(
    not hasattr(lightning.pytorch.callbacks, "EMAWeightAveraging"),
    reason="it uses EMAWeightAveraging, which came with Lightning 2.6",
)


@pytest.fixture
def project(cli):
    """The tests' hardware takes the place of the one that the project's `trainer` names."""
    shutil.copytree(TEMPLATE, cli.folder, dirs_exist_ok=True)
    return [*PROJECT, "hardware=auto"]


def assert_matches(run, reference, tolerance=1e-4):
    assert run.record["step"] == reference.steps
    assert update_error(run.weights, reference.weights, reference.initial) < tolerance
    for name in reference.validations[0]:
        expected = [each[name] for each in reference.validations]
        assert run.column(f"eval_{name}")[: len(expected)] == pytest.approx(expected, tolerance)
    for name, value in reference.tested.items():
        assert run.record["exported_metrics"][f"eval_{name}"] == pytest.approx(value, tolerance)


@pytest.mark.matrix(but=["fsdp*cpu", "colossalai2*cpu", "colossalai2*cuda"])
@over(ranks=[2], keep=engines("32"))
def test_project_gives_the_weights_and_metrics_of_lightnings_trainer(cli, project, cell, ranks):
    reference = on_lightning(cli.folder / "theirs", "experiment=long")
    how = [*cell.overrides(), f"hardware.devices={ranks}"]
    run = cli.train("run", *project, "experiment=long", *how)
    assert_matches(run, reference)
    assert run.record["exported_step"] < run.record["step"] < 30 * 6  # it has stopped early
    for name in ("right", "size", "train/loss"):
        assert run.column(name)[-1] == pytest.approx(reference.last[name], 1e-4)
    ours, theirs = ((cli.folder / n / "losses.jsonl").read_text() for n in ("run", "theirs"))
    assert json.loads(ours) == pytest.approx(json.loads(theirs), 1e-4)
    assert not [each for each in run.record["notices"] if "warning" in each or "self." in each]


NO_BEST = "callbacks.model_checkpoint.monitor=null"
CASES = {
    "ema": ["experiment=long", NO_BEST, EMA],
    "late-ema": [
        NO_BEST,
        EMA,
        "+callbacks.ema.update_starting_at_step=3",
        "callbacks.early_stopping=null",
    ],
    "min-delta": ["experiment=long", "+callbacks.early_stopping.min_delta=0.3", NO_BEST],
    "min-epochs": [
        "experiment=long",
        "trainer.min_epochs=9",
        "callbacks.early_stopping.patience=1",
    ],
    "of-training": ["experiment=long", "callbacks.early_stopping.monitor=size", NO_BEST],
    "max-steps": [
        "+trainer.max_steps=12",
        "+trainer.gradient_clip_val=0.1",
        "+trainer.gradient_clip_algorithm=value",
    ],
    "accumulating": ["+trainer.accumulate_grad_batches=2", "callbacks=none", "model.net.width=6"],
    "fdr": ["debug=fdr"],
    "limit": ["debug=limit"],
    "overfit": ["debug=overfit"],
}


@pytest.mark.matrix(but=["cpu-ema", "min-epochs*cpu", "cpu-min-epochs", "cpu-limit"])
@pytest.mark.parametrize(
    "case", [pytest.param(n, marks=[needs_ema] * (EMA in CASES[n])) for n in CASES]
)
def test_trainers_options_and_callbacks_mean_what_they_mean_there(cli, project, case):
    run = cli.train("run", *project, *CASES[case])
    assert_matches(run, on_lightning(cli.folder / "theirs", *CASES[case]))


@pytest.mark.matrix(but=["cpu-True"])
@pytest.mark.parametrize("runs_itself", [False, True])
def test_resume_restores_the_callbacks_on_other_ranks(cli, project, runs_itself):
    job = [*project, "experiment=long", NO_BEST, "checkpoint.keep_every=4"]
    job += ["+callbacks.early_stopping.min_delta=0.3"] * runs_itself
    whole = cli.train("whole", *job)
    later = whole.column("right")
    for step in (8, 12):
        start = f"checkpoint.load=whole/checkpoints/step-{step:06d}"
        resumed = cli.train(f"from-{step}", *job, start, f"hardware.devices={1 + (step == 8)}")
        assert resumed.record["step"] == whole.record["step"]
        assert [row.get("right") for row in resumed.rows if "loss" in row] == later[step:]
        torch.testing.assert_close(resumed.weights, whole.weights, atol=1e-4, rtol=1e-4)
    assert_identical(resumed.weights, whole.weights)


@pytest.mark.matrix(but=["fsdp*cpu-False"])
@pytest.mark.parametrize("averages", [False, pytest.param(True, marks=needs_ema)])
@over(ranks=[2], keep=engines("32"))
def test_run_goes_on_from_a_ckpt_as_lightning_does(cli, project, averages, cell, ranks):
    job = [NO_BEST, "callbacks.smoothing=null", "model.optimizer.lr=0.1", *[EMA] * averages]
    job += ["callbacks.early_stopping.patience=4"]
    on_lightning(cli.folder / "first", *job)
    job += [f"ckpt_path='{cli.folder}/first/checkpoints/last.ckpt'", "trainer.max_epochs=20"]
    reference = on_lightning(cli.folder / "theirs", *job)
    how = [*cell.overrides(), f"hardware.devices={ranks}", "checkpoint.keep_every=25"]
    run = cli.train("run", *project, *job, *how)
    reference.validations[0].pop("val/acc_best")
    assert_matches(run, reference)
    assert run.record["first_step"] == 18 and run.column("right")[-1] == reference.last["right"]
    later = cli.train("later", "checkpoint.load=run/checkpoints/step-000025")
    assert_identical(later.weights, run.weights)
    cli(*project, *job, "data.batch_size=8", "model.net.width=4").refused("global batch")


@pytest.mark.cpu_only
def test_ckpt_of_one_epoch_needs_the_same_batches_or_new_data(cli, project):
    on_lightning(cli.folder / "first", NO_BEST, "trainer.max_epochs=1")
    job = [*project, NO_BEST, f"ckpt_path='{cli.folder}/first/checkpoints/last.ckpt'"]
    cli(*job, "data.batch_size=2").refused("global batch")


@pytest.mark.matrix(but=["cpu-False"])
@pytest.mark.parametrize("splits", [False, True])
def test_ckpt_is_tested_and_predict_step_serves_predict(cli, project, splits):
    reference = on_lightning(cli.folder / "theirs", NO_BEST)
    how = [*project, "--checkpoint", "theirs/checkpoints/last.ckpt", "hardware.devices=2"]
    how += ["strategy=fsdp", f"recipe.split_validation={splits}"]
    tested = json.loads(cli("evaluate", *how, "recipe.evaluate=test", "--json").expect(0).out)
    assert tested["eval_test/loss"] == pytest.approx(reference.tested["test/loss"], 1e-5)
    cli("predict", *how, "--to", "p.jsonl").expect(0)
    rows = list(map(json.loads, (cli.folder / "p.jsonl").read_text().splitlines()))
    x, labels = Stored("/", 4).predict_dataloader().dataset.tensors
    assert [(row["index"], row["label"]) for row in rows] == list(enumerate(labels.tolist()))
    logits = torch.tensor([row["logits"] for row in rows])
    torch.testing.assert_close(logits, reference.module.eval().net(x))


@pytest.mark.matrix
@pytest.mark.cpu_only
def test_project_is_swept_extended_resumed_and_verified(cli, project):
    named = ["--config-dir", "configs", "--config-name", "train", "trainer.max_epochs=1"]
    cli("-m", *named, "model.optimizer.lr=0.01,0.1", "hydra.sweep.dir=sweep").expect(0)
    cli("extend", "sweep", "model.optimizer.lr=0.2").expect(0)
    assert [cli.run(f"sweep/{n}").column("lr")[0] for n in range(3)] == [0.01, 0.1, 0.2]
    cli("resume", "sweep/0", "train.epochs=2").expect(0)
    assert cli.run("sweep/0").step() == 12
    cli("verify", *project, "strategy=fsdp", "precision=32").expect(0)
    old = [
        "+model@recipe.module=classifier",
        "+data@recipe.datamodule=points",
        "logger=tensorboard",
    ]
    old += ["+paths.data_dir=/data", "recipe.module.net.width=4", "train.steps=1", "debug=true"]
    assert list(cli.train("old", *project, *old).path.rglob("events.out.*"))


def settings(*overrides):
    composer = Composer(str(TEMPLATE / "configs"), "train")
    job = resolve(composer.compose(list(overrides)), TEMPLATE / "run")
    return dict(leaves(job.config)) | job.choices


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("", {"train.patience": 2, "train.monitor": "eval_val/loss", "checkpoint.export": "best"}),
        ("", {"recipe.datamodule.data_dir": f"{TEMPLATE}/data/", "callbacks.early_stopping": None}),
        ("", {"callbacks.watcher.folder": f"{TEMPLATE}/run", "callbacks.smoothing.epochs": 3}),
        ("data.batch_size=6 seed=7", {"recipe.module.net.width": 6, "seed": 7}),
        ("trainer=ddp", {"hardware": "cuda", "hardware.devices": 4, "precision": "16-mixed"}),
        (
            "trainer=ddp precision=bf16 hardware.devices=2",
            {"precision": "bf16", "hardware.devices": 2},
        ),
        (
            "+trainer.strategy=deepspeed_stage_3_offload",
            {"strategy.stage": 3, "strategy.offload": True},
        ),
        (
            "train.steps=7 train.patience=9",
            {"train.steps": 7, "train.epochs": None, "train.patience": 9},
        ),
        (
            "logger=wandb experiment=long",
            {"logger.tags": ["points", "long"], "logger.group": "long"},
        ),
        ("logger=many", {"logger": "[tensorboard,wandb]", "logger.wandb.mode": "offline"}),
        ("logger=mlflow logger.experiment=x", {"logger": "mlflow", "logger.experiment": "x"}),
        (
            "logger=null test=false debug=true",
            {"logger": "none", "recipe.test": False, "debug": True},
        ),
        ("callbacks.model_checkpoint.save_top_k=3", {"checkpoint.keep_best": 3}),
        ("callbacks.model_checkpoint.save_top_k=-1", {"checkpoint.keep_every": "epoch"}),
        ("+trainer.max_time=00:12:00:00", {"callbacks.max_time.duration": "00:12:00:00"}),
    ],
)
def test_projects_config_becomes_the_launchers_settings(overrides, expected):
    found = settings(*overrides.split())
    assert {key: found[key] for key in expected} == expected


@pytest.mark.parametrize(
    ("override", "phrase"),
    [
        ("logger=comet", "logger.comet"),
        ("+trainer.reload_dataloaders_every_n_epochs=1", "trainer.reload_dataloaders"),
        ("trainer.devices=[2,3]", "CUDA_VISIBLE_DEVICES"),
        ("callbacks.model_checkpoint.monitor=train/loss", "callbacks.model_checkpoint follows"),
        ("train=false", "python -m launcher evaluate"),
        ("experiment=lnog", "experiment=long"),
        ("model.optimiser.lr=1", "model.optimizer.lr"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(override, phrase):
    with pytest.raises(launcher.Refusal, match=phrase):
        settings(override)
