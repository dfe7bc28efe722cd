"""Phases, `@after_step` and `gather`: what they do, and which misuses raise an error."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from launcher import after_step, gather, phase
from launcher.base.errors import Failure, Refusal
from tests.research import Counted, Duel, Research, Stack
from tests.support.results import update_error

pytestmark = pytest.mark.slow


def using(recipe, *more):
    target = f"recipe._target_={recipe.__module__}.{recipe.__name__}"
    return ["recipe=line", target, "train.steps=4", "train.batch_size=7", *more]


class Labelled(Research):
    def parameter_groups(self, model):
        head = {"params": model.head.parameters(), "optimizer": "head", "lr_scale": 0.5}
        return [{"params": model.layers.parameters()}, head]


def test_phases_and_parameter_groups_get_their_configured_optimizers(cli):
    run = cli.train("duel", *using(Duel, "scheduler=constant", "+optimizers.fool.lr=0.25"))
    assert (run.rows[-2]["judge_lr"], run.rows[-2]["fool_lr"]) == (0.001, 0.25)
    cli(*using(Duel, "+optimizers.fol.lr=1")).refused("Did you mean optimizers.fool?")
    cli(*using(Duel, "+optimizers.fool.lrr=1")).refused("Did you mean optimizers.fool.lr?")
    cli(*using(Duel, "strategy=colossalai_gemini", "precision=16")).refused("cannot run phases")

    run = cli.train("groups", *using(Labelled, "+optimizer@optimizers.head=muon"))
    manifest = (run.path / "checkpoints/step-000004/manifest.json").read_text()
    assert "momentum_buffer/head.weight" in manifest and "exp_avg/layers.0.weight" in manifest
    cli("resume", "groups", "train.steps=6", "strategy=fsdp", "hardware.devices=2").expect(0)


class Normalising(torch.optim.SGD):
    """It couples its parameters, so they cannot be divided among owners."""

    def step(self):
        weights = [p for group in self.param_groups for p in group["params"]]
        norm = nn.utils.get_total_norm([p.grad for p in weights])
        for weight in weights:
            weight.grad /= norm
        super().step()


def test_optimizer_that_couples_its_parameters_runs_on_one_rank(train):
    coupled = using(Research, "optimizer=custom", f"optimizer._target_={__name__}.Normalising")
    coupled += ["optimizer.lr=0.1"]
    alone, sharded = train(*coupled), train(*coupled, "strategy=fsdp", ranks=2)
    assert update_error(sharded.weights, alone.weights, Research().model().state_dict()) < 1e-5
    assert "rank 0 steps them all" in sharded.record["notices"][0]


class Distilling(Research):
    def model(self):
        return nn.ModuleDict({"student": Stack(), "teacher": Stack().requires_grad_(False)})

    def loss(self, model, batch):
        return (model.student(batch[0]) - model.teacher(batch[1])).float().square().mean()

    @after_step
    def follow(self, model):
        for ours, theirs in zip(
            model.teacher.parameters(), model.student.parameters(), strict=True
        ):
            assert ours.dtype == torch.float32
            ours.data = ours.lerp(theirs, 0.5)


@pytest.mark.parametrize(
    "strategy", [["strategy=colossalai_gemini"], ["strategy=deepspeed", "strategy.stage=3"]]
)
def test_after_step_writes_frozen_weights_in_fp32_under_zero3_and_gemini(train, strategy):
    arguments = using(Distilling, "optimizer=sgd", "optimizer.lr=0.1")
    start, alone = train(*arguments, "train.steps=1"), train(*arguments)
    run = train(*arguments, *strategy, "precision=16", "precision.initial_scale=256", ranks=2)
    teacher = {name: t for name, t in start.weights.items() if name.startswith("teacher")}
    assert update_error(run.weights, alone.weights, teacher) < 5e-3


class UndeclaredWrite(Duel):
    @after_step("maker")
    def then(self, model):
        super().then(model)


class Mistyped(Duel):
    @phase("critik")
    def judge(self, model, batch):
        return super().judge(model, batch)


class GathersTwice(Research):
    def loss(self, model, batch):
        return gather(model(batch[0])).mean() + gather(batch[1]).mean()


class GathersViews(Research):
    def loss(self, model, batch):
        return gather(model(torch.cat(batch[:2]))).mean()


class OtherSum(Counted):
    def loss(self, model, batch):
        means = super().loss(model, batch)
        return {**means, "loss": means["values"] + 3 * means["rows"]}


class Reentrant(Research):
    def loss(self, model, batch):
        x = batch[0].requires_grad_()
        return model.head(checkpoint(model.layers[0], x, use_reentrant=True)).square().mean()


class DropsByRank(Research):
    def loss(self, model, batch):
        x = model.layers[0](batch[0])
        return model.head(model.layers[1](x) if 0 in batch[2] else x).square().mean()


@pytest.mark.parametrize(
    ("recipe", "strategy", "cause"),
    [
        (UndeclaredWrite, "fsdp", r"uses critic\.head\.weight.*does not name it"),
        (Mistyped, "ddp", "Did you mean critic"),
        (GathersTwice, "ddp", r"gather\(\) twice"),
        (GathersViews, "ddp", "one row per sample"),
        (OtherSum, "ddp", "not the sum of values, rows"),
        (Reentrant, "colossalai", "use_reentrant=False"),
        (Reentrant, "ddp", "use_reentrant=False"),
        (DropsByRank, "fsdp", r"needs layers\.1\.weight"),
    ],
)
def test_misuse_of_phases_gather_or_checkpointing_raises(train, recipe, strategy, cause):
    with pytest.raises((Failure, Refusal), match=cause):
        own = [f"strategy={strategy}", "train.shuffle=false", "train.allow_split_dependence=true"]
        train(*using(recipe, *own), ranks=2)
