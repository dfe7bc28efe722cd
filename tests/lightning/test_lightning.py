"""recipe=lightning, against Lightning's own Trainer on one device."""

import json
import os
import warnings
from functools import cache

import lightning
import pytest
import torch

from launcher import context
from launcher.base.errors import Failure
from tests.lightning import modules
from tests.support.cells import engines, over
from tests.support.results import assert_identical, update_error

pytestmark = pytest.mark.slow

EPOCHS = 4  # of three steps
RECIPE = ["recipe=lightning", "optimizer=module", "scheduler=module"]
AS_TRAINER = [f"train.epochs={EPOCHS}", "train.clip_norm=null", "train.eval_every=epoch", "seed=5"]


def using(name):
    return [
        f"recipe.module._target_={modules.__name__}.{name}",
        f"recipe.datamodule._target_={modules.__name__}.Points",
    ]


def job(name, *more):
    return [*RECIPE, *using(name), *AS_TRAINER, *more]


class Keeping(lightning.Callback):
    def __init__(self):
        self.epochs = []

    def on_train_epoch_start(self, trainer, module):
        if trainer.current_epoch:
            self.on_train_end(trainer, module)

    def on_train_end(self, trainer, module):
        self.epochs.append({name: float(value) for name, value in trainer.callback_metrics.items()})


@cache
def lightning_reference(name, sets=1, **options):
    """The initial weights, the final ones, and each epoch's metrics."""
    with torch.random.fork_rng(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.manual_seed(5)
        data, module, kept = modules.Points(sets=sets), getattr(modules, name)(), Keeping()
        initial = {key: tensor.clone() for key, tensor in module.state_dict().items()}
        quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
        lightning.Trainer(
            accelerator="cpu",
            max_epochs=EPOCHS,
            num_sanity_val_steps=0,
            callbacks=kept,
            **quiet,
            **options,
        ).fit(module, data)
    return initial, module.state_dict(), kept.epochs


def assert_matches_lightning(run, reference, tolerance=1e-5):
    initial, final, epochs = reference
    assert update_error(run.weights, final, initial) < tolerance
    for name in epochs[0].keys() - {"train/loss", "train/loss_step"}:
        logged = run.column(f"eval_{name}") or run.column(name)
        assert logged == pytest.approx([epoch[name] for epoch in epochs], rel=1e-4), name


@pytest.mark.matrix(
    but=["fsdp*cpu-Template", "deepspeed3*cpu-Busy", "colossalai2*cpu-Stepped", "ddp*cuda-Reacting"]
)
@pytest.mark.parametrize("name", ["Template", "Busy", "Stepped", "Reacting"])
@over(ranks=[2], keep=engines("32"))
def test_weights_and_metrics_match_lightnings_trainer(train, name, cell, ranks):
    run = train(*job(name, *cell.overrides(), "train.micro_batch_size=3"), ranks=ranks)
    assert_matches_lightning(run, lightning_reference(name))
    if name == "Reacting":
        assert run.column("eval_loss") == run.column("eval_val_loss")
    if name == "Template":
        assert len(set(run.column("lr"))) > 1
        assert run.column("eval_loss") == run.column("eval_val/loss")
        assert [n for n in run.record["notices"] if "DataLoader" not in n] == []


@pytest.mark.matrix(but=["deepspeed2*cpu"])
@over(ranks=[2], keep=lambda cell: cell.precision == "bf16" and engines("bf16")(cell))
def test_metrics_accumulate_in_full_precision_under_bf16(train, cell, ranks):
    run = train(*job("Template", *cell.overrides()), ranks=ranks)
    expected = lightning_reference("Template")[2][0]
    assert run.column("eval_val/loss")[0] == pytest.approx(expected["val/loss"], rel=0.02)
    assert run.column("eval_val/MulticlassAccuracy")[0] * 21 % 1 == pytest.approx(0, abs=1e-5)


def test_several_validation_loaders_and_clipping_match_lightnings_trainer(train):
    run = train(*job("Busy", "+recipe.datamodule.sets=2", "train.clip_norm=0.2"), ranks=3)
    assert_matches_lightning(run, lightning_reference("Busy", sets=2, gradient_clip_val=0.2))


@pytest.mark.matrix(but=["Busy"])
@pytest.mark.parametrize("name", ["Template", "Busy", "Stepped", "CountingCorrect"])
def test_resume_is_exact_between_epochs_and_within_one(train, name):
    settings = job(name, "strategy=fsdp", "checkpoint.every=1", "checkpoint.keep=99")
    whole = train(*settings, ranks=2)
    for step in (6, 7):
        start = f"checkpoint.load='{whole.path}/checkpoints/step-{step:06d}'"
        resumed = train(*settings, start, ranks=2)
        assert_identical(resumed.weights, whole.weights)
        assert resumed.column("eval_loss")[-2:] == whole.column("eval_loss")[-2:]


class Downloading(modules.Points):
    def prepare_data(self):
        (context.folder / f"prepared-{os.environ['RANK']}").touch()


@pytest.mark.cpu_only
def test_prepare_data_runs_once_on_each_node(train):
    data = f"recipe.datamodule._target_={__name__}.Downloading"
    run = train(*job("Template"), data, "train.epochs=1", ranks=4, nodes=2)
    assert sorted(path.name for path in run.path.glob("prepared-*")) == ["prepared-0", "prepared-2"]


class Annealing(modules.Template):
    """Its lists are state, and validation changes a tensor without changing its sum."""

    def __init__(self):
        super().__init__()
        self.factors, self.balance, self.outputs = [1.0], torch.tensor([0.5, 0.5]), []

    def training_step(self, batch, batch_idx):
        self.outputs += batch[1].tolist()
        return super().training_step(batch, batch_idx) * self.factors[-1] * float(self.balance[0])

    def on_train_epoch_end(self):
        self.factors.append(0.3 * self.factors[-1])
        self.outputs.clear()

    def on_validation_end(self):
        self.balance = torch.tensor([0.125, 0.875])


def test_lists_and_what_validation_sets_reach_all_ranks_and_survive_a_resume(train):
    settings = [
        *job("Template"),
        f"recipe.module._target_={__name__}.Annealing",
        "optimizer=sgd",
        "scheduler=constant",
    ]
    whole = train(*settings, "checkpoint.every=7", "checkpoint.keep=9", ranks=2)
    torch.testing.assert_close(whole.weights, train(*settings).weights)
    resumed = train(*settings, f"checkpoint.load='{whole.path}/checkpoints/step-000007'", ranks=2)
    assert_identical(resumed.weights, whole.weights)


def test_resume_after_an_epoch_end_does_not_repeat_its_hooks(train):
    whole, stopped = train(*job("Template")), train(*job("Template"), stop_after=9)
    assert stopped.record["step"] == 4
    resumed = train(*job("Template"), resume=stopped)
    assert_identical(resumed.weights, whole.weights)
    assert resumed.column("eval_loss") == whole.column("eval_loss")
    first, _, *later = whole.column("train/f1")  # no process has seen all of the second epoch
    assert resumed.column("train/f1") == [first, *later]


def test_project_runs_from_its_own_config_files_and_is_verified_and_tested(cli):
    cli.write(
        "configs/model/mine.yaml",
        f"""
_target_: {modules.__name__}.Template
net: {{_target_: {modules.__name__}.network}}
optimizer: {{_target_: torch.optim.Adam, _partial_: true, lr: 0.03}}
""",
    )
    cli.write("configs/data/mine.yaml", f"_target_: {modules.__name__}.Points\nbatch_size: 8\n")
    project = ["--config-dir=configs", "recipe=lightning", "seed=5"]
    project += ["+model@recipe.module=mine", "+data@recipe.datamodule=mine"]
    run = cli.train("run", *project, "train.epochs=2")
    cli("resume", "run", f"train.epochs={EPOCHS}").expect(0)
    initial, final, _ = lightning_reference("Template")
    assert update_error(run.weights, final, initial) < 1e-5
    tested = cli("evaluate", "run", "--json", "recipe.evaluate=test").expect(0).out
    assert json.loads(tested).keys() >= {"eval_loss", "eval_test/loss"}
    cli("verify", *project, "strategy=fsdp", "precision=32").expect(0)


@pytest.mark.parametrize(
    ("name", "more", "phrases"),
    [
        ("Manual", ["dry_run=true"], ["manual optimization", "@phase"]),
        ("ManualFlag", [], ["manual optimization"]),
        ("Clipping", ["dry_run=true"], ["configure_gradient_clipping()", "train.clip_norm"]),
        ("Plain", ["optimizer.lr=0.1"], ["optimizer.lr", "recipe.module"]),
        ("Plain", ["+recipe.module.lr=0.1"], ["recipe.module.lr is not an argument"]),
        ("Template", ["optimizer=sgd"], ["scheduler=cosine"]),
        ("Points", [], ["not a LightningModule"]),
    ],
)
def test_unsupported_module_or_setting_is_refused(cli, name, more, phrases):
    cli("recipe=lightning", *using(name), *more).refused(*phrases)


def test_hook_can_be_ignored_and_the_optimizer_replaced(train):
    more = ["recipe.ignore=[configure_gradient_clipping]", "optimizer=sgd", "optimizer.lr=0.7"]
    assert set(train(*job("Clipping", *more, "scheduler=constant")).column("lr")) == {0.7}


@pytest.mark.parametrize(
    ("name", "cause", "saved"),
    [
        ("Pruning", r"on_train_epoch_end\(\) writes to net.0.weight", 3),
        ("Growing", "adds parameters to the optimizer", 3),
        ("Forgetting", "optimizer's state", 3),
        ("Sampling", "calls the model", 3),
        ("Peeking", "uses its batch", 1),
        ("Curious", "trainer.checkpoint_callback", 3),
    ],
)
def test_unsupported_hook_raises_and_completed_steps_are_saved(train, name, cause, saved):
    with pytest.raises(Failure, match=cause):
        train(*job(name, "strategy=fsdp"))
    assert train.last.checkpoints == [f"step-{saved:06d}"]


def test_split_validation_warns_of_state_that_it_cannot_merge(train):
    run = train(*job("CountingCorrect", "train.epochs=1", "recipe.split_validation=true"), ranks=2)
    assert "changes self.correct" in str(run.record["notices"])


def test_split_validation_merges_metrics_and_lists(train):
    run = train(*job("Busy", "recipe.split_validation=true", "strategy=fsdp"), ranks=2)
    assert_matches_lightning(run, lightning_reference("Busy"))


def test_weighted_loss_and_batch_norm_match_lightnings_trainer(train):
    assert_matches_lightning(
        train(*job("Imbalanced"), ranks=2), lightning_reference("Imbalanced"), 1e-4
    )


@pytest.mark.matrix(but=["fsdp*cpu", "deepspeed3*cpu"])
@over(ranks=[2], keep=engines("32", "16"))
def test_validation_counts_each_sample_once_in_any_kind_of_state(train, cell, ranks, tmp_path):
    counted = f"recipe.weight={modules.__name__}.count"
    run = train(*job("Bookkeeping", *cell.overrides(), counted), ranks=ranks)
    initial, final, epochs = lightning_reference("Bookkeeping", default_root_dir=tmp_path)
    assert update_error(run.weights, final, initial) < cell.tolerance
    for name in ("val_loss", "seen"):
        expected = [epoch[name] for epoch in epochs]
        assert run.column(f"eval_{name}") == pytest.approx(expected, rel=10 * cell.tolerance)
    assert (run.path / "rows.txt").read_text() == (tmp_path / "rows.txt").read_text()
    assert_identical(torch.load(run.path / "last.pt", "cpu"), run.weights)


@pytest.mark.parametrize("workers", [0, 2])
def test_data_set_gets_the_worker_info_and_init_of_its_dataloader(train, workers):
    own = [*RECIPE, f"recipe.module._target_={modules.__name__}.Streaming", "train.epochs=2"]
    run = train(*own, f"train.workers={workers}", ranks=2)
    assert run.column("total") == [64 + 63 / 2] * 2
