"""Lightning's callbacks: the order of their hooks, what they cost, and those that are refused."""

import json
import warnings

import lightning
import pytest
import torch
import torchmetrics

from launcher import context
from launcher.base.errors import Unsupported
from launcher.lightning.callbacks import runs_callback
from launcher.lightning.usage import usage_of
from launcher.training.full_weights import FullWeights
from tests.lightning import modules
from tests.lightning.test_lightning import job, using

pytestmark = pytest.mark.slow

STAGES = ("fit", "train", "train_epoch", "train_batch")
STAGES += tuple(f"{s}{unit}" for s in ("validation", "test") for unit in ("", "_epoch", "_batch"))
HOOKS = ["setup", *(f"on_{stage}_{edge}" for stage in STAGES for edge in ("start", "end"))]


class Tracing(lightning.Callback):
    def __init__(self):
        self.calls = []
        for name in HOOKS:
            setattr(self, name, self.noting(name))

    def noting(self, name):
        def hook(trainer, module, *arguments, **options):
            counts = [trainer.global_step, trainer.current_epoch] * ("_batch" in name)
            self.calls.append([name, *counts[: 1 if "test" in name else 2]])
            if name == "on_test_end" and context.folder.is_absolute():
                (context.folder / "calls.json").write_text(json.dumps(self.calls))

        return hook


@pytest.mark.cpu_only
def test_hooks_come_in_lightnings_order(train):
    own = [f"callbacks.trace._target_={__name__}.Tracing", "recipe.test=true", "train.epochs=2"]
    run = train(*job("Template"), *own)
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        options = {"accelerator": "cpu", "max_epochs": 2, "num_sanity_val_steps": 0, **quiet}
        trainer = lightning.Trainer(callbacks=(theirs := Tracing()), **options)
        trainer.fit(module := modules.Template(), data := modules.Points())
        trainer.test(module, data, verbose=False)
    assert json.loads((run.path / "calls.json").read_text()) == theirs.calls


class Counting(lightning.Callback):
    steps = 0

    def on_train_batch_end(self, trainer, pl_module, *unused):
        self.steps += 1
        trainer.logger.log_metrics({"steps": self.steps})
        trainer.should_stop = trainer.global_step == 5


class Reading(Counting):
    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
        pl_module.log("numbers", float(pl_module.net[0].weight.data.flatten().numel()))


class Configuring(modules.Plain):
    def __init__(self, kind="Counting"):
        super().__init__()
        self.kind, self.gathered = globals()[kind], 0
        original = FullWeights.run

        def counting(weights, name, *arguments):
            (context.folder / f"gathered-{name}").touch()
            FullWeights.run = original
            original(weights, name, *arguments)

        FullWeights.run = counting

    def configure_callbacks(self):
        return self.kind()

    def on_fit_end(self):
        """It makes sure that the counting ends."""


@pytest.mark.parametrize("kind", ["Counting", "Reading"])
def test_weights_are_gathered_only_for_a_hook_that_can_reach_them(train, kind):
    own = [f"recipe.module._target_={__name__}.Configuring", f"recipe.module.kind={kind}"]
    run = train(*job("Plain"), *own, "strategy=fsdp", ranks=2)
    assert run.column("steps") == [1, 2, 3, 4, 5]
    assert run.record["reason"] == "ended early: trainer.should_stop was set"
    assert (run.path / "gathered-on_train_batch_start").exists() == (kind == "Reading")
    assert not (run.path / "gathered-on_train_batch_end").exists()
    assert run.column("numbers") == [32] * 5 * (kind == "Reading")


def test_usage_follows_attributes_and_gives_up_on_anything_else():
    def hook(first, second, third, *rest):
        first.step += second.scale(lambda: first.rate)
        return rest[0]

    first, second, third, fourth = usage_of(hook, 4)
    assert first.is_only({"step", "rate"}) and not first.is_only({"step"})
    assert second.is_only({"scale"}) and third.is_only() and not fourth.is_only({"x"})
    for opaque in (lambda first: None, torch.add, eval("lambda first: None")):
        assert not usage_of(opaque, 1)[0].is_only()


class Clipping(lightning.Callback):
    def on_before_optimizer_step(self, trainer, pl_module, optimizer):
        raise AssertionError


class Saving(lightning.pytorch.callbacks.ModelCheckpoint): ...


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    ("target", "phrases"),
    [
        ("lightning.pytorch.callbacks.BackboneFinetuning", ["BackboneFinetuning", "Freeze"]),
        ("lightning.pytorch.callbacks.WeightAveraging", ["not exponential", "keep_every"]),
        (f"{__name__}.Saving", ["Saving", "Lightning's own ModelCheckpoint"]),
        (f"{__name__}.Clipping", ["on_before_optimizer_step()", "train.log_norms"]),
        ("torch.nn.Identity", ["neither"]),
    ],
)
def test_callback_that_cannot_be_honoured_is_refused_by_name(cli, target, phrases):
    done = cli("recipe=lightning", *using("Plain"), f"+callbacks.odd._target_={target}")
    done.refused("callbacks.odd", *phrases)


def test_hooks_of_an_instance_are_refused_too():
    callback = lightning.pytorch.callbacks.LambdaCallback(on_after_backward=print)
    with pytest.raises(Unsupported, match="on_after_backward"):
        runs_callback("callbacks.odd", callback, [])


class Summing(lightning.Callback):
    def __init__(self):
        self.early, self.late = torchmetrics.SumMetric(), {}

    def on_train_batch_end(self, trainer, pl_module, outputs, batch, batch_idx):
        for metric in (self.early, self.late.setdefault("late", torchmetrics.SumMetric())):
            metric.update(len(batch[0]))

    def on_train_epoch_end(self, trainer, pl_module):
        self.log("early", self.early.compute())
        self.log_dict({"late": self.late["late"].compute()})


def test_callback_logs_by_itself_and_its_metrics_count_each_sample_once(train):
    own = [f"callbacks.sum._target_={__name__}.Summing", "train.epochs=2"]
    run = train(*job("Plain"), *own, ranks=2)
    assert run.column("early") == run.column("late") == [17, 34]


class Staged(modules.Plain):
    def setup(self, stage):
        self.net, self.stage = modules.network(), stage

    def training_step(self, batch, batch_idx):
        trainer = self.trainer
        self.log_dict({"place": 10.0 * self.current_epoch + batch_idx}, on_step=True)
        self.log("length", float(trainer.estimated_stepping_batches))
        return super().training_step(batch)

    def test_step(self, batch):
        self.log_dict({"is_set_up": float(self.stage == "test"), "bias": self.net[0].bias[0]})


EVERY_STEP = "train.log_every=1"
STAGED = [*job("Plain"), f"recipe.module._target_={__name__}.Staged"]


def test_module_is_set_up_for_its_test_and_keeps_its_trained_layers(train):
    run = train(*STAGED, "recipe.test=true", "train.epochs=1")
    assert run.column("eval_test_is_set_up") == [1]
    assert run.column("eval_test_bias") == [pytest.approx(run.weights["net.0.bias"][0].item())]


@pytest.mark.cpu_only
def test_new_data_begins_an_epoch_and_the_module_knows_the_whole_length(cli):
    cli.train("first", *STAGED, "train.epochs=2", "checkpoint.keep_every=4", EVERY_STEP)
    branch = ["checkpoint.load=first/checkpoints/step-000004", "checkpoint.new_data=true"]
    cli(*branch).refused("train.steps=N")
    run = cli.train("branch", *branch, "train.epochs=null", "train.steps=9")
    assert run.column("place") == [20, 21, 22, 30, 31] and set(run.column("length")) == {9}
    later = cli.train("later", "checkpoint.load=branch/checkpoints/step-000008")
    assert later.column("place") == [31]


class FailingTest(Staged):
    def test_step(self, batch):
        raise ValueError("the test set is broken")


@pytest.mark.cpu_only
def test_failed_test_set_keeps_the_training_and_says_how_to_export(cli):
    own = [f"recipe.module._target_={__name__}.FailingTest", "recipe.test=true", "train.epochs=1"]
    failed = cli(*job("Plain"), *own, "hydra.run.dir=run").expect(1)
    assert "the test set is broken" in failed.err and "recipe.test=false" in failed.text
    rows = cli.run("run").column("loss")
    cli("resume", "run", "recipe.test=false").expect(0)
    assert cli.run("run").column("loss") == rows and "net.0.bias" in cli.run("run").weights
