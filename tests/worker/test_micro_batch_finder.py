"""train.micro_batch_size=auto."""

import os
import random
import resource
import signal

import psutil
import pytest
import torch
from torch import nn
from torch.utils.data import IterableDataset

from tests import recipes
from tests.hazards import using
from tests.support.plain import Setting, plain_run
from tests.support.results import assert_identical, update_error

pytestmark = pytest.mark.slow

SETTING = Setting(batch_size=24)
AUTO = [*SETTING.overrides(), "train.micro_batch_size=auto"]


class MemoryLimited(recipes.Line):
    """On the last rank, so many samples fit in a pass: `most`, and `later` from step 6 on."""

    def __init__(self, most=24, later=None, where="forward"):
        super().__init__(size=48)
        self.most, self.later, self.where = most, later or most, where

    def loss(self, model, batch):
        def fail(*_):
            raise torch.OutOfMemoryError("CUDA out of memory.")

        loss = super().loss(model, batch)["loss"]
        is_last = int(os.environ.get("RANK", 0)) == int(os.environ.get("WORLD_SIZE", 1)) - 1
        if is_last and len(batch[0]) > (self.most if self.step < 6 else self.later):
            fail() if self.where == "forward" or not model.training else loss.register_hook(fail)
        return {"loss": loss, "size": len(batch[0])}


def assert_same_training(run):
    expected = plain_run(MemoryLimited, SETTING)
    assert update_error(run.weights, expected.weights, expected.initial) < 1e-5
    assert run.column("loss") == pytest.approx([row["loss"] for row in expected.rows], rel=1e-4)


@pytest.mark.parametrize("where", ["forward", "backward"])
def test_single_rank_retries_the_step_with_a_smaller_micro_batch(train, where):
    run = train(
        *using(MemoryLimited), *AUTO, "+recipe.most=9", "+recipe.later=3", f"+recipe.where={where}"
    )
    assert_same_training(run)
    assert (run.column("size")[4], run.column("size")[-1], run.record["micro_batch_size"]) == (
        8,
        2,
        2,
    )


@pytest.mark.gpu_too
def test_resume_keeps_the_micro_batch_size_that_was_found(train):
    arguments = [*using(MemoryLimited), *AUTO, "+recipe.most=7"]
    whole, run = train(*arguments), train(*arguments, stop_after=9)
    assert 0 < run.record["step"] < 9
    assert_identical(train(*arguments, resume=run).weights, whole.weights)
    assert run.column("size") == whole.column("size")


@pytest.mark.matrix(but=["fsdp", "deepspeed"])
@pytest.mark.parametrize("strategy", ["ddp", "fsdp", "deepspeed", "colossalai"])
def test_several_ranks_restart_after_out_of_memory_and_lose_no_step(cli, strategy):
    limited = [*using(MemoryLimited), "+recipe.most=12", "+recipe.later=7", "train.log_every=1"]
    run = cli.train("run", *limited, *AUTO, f"strategy={strategy}", "hardware.devices=2")
    assert_same_training(run)
    assert (run.record["first_step"], run.record["micro_batch_size"]) == (5, 6)
    assert any("goes on from step 5 with micro-batches of 6" in n for n in run.record["notices"])
    assert (run.record["state"], run.record["error"]) == ("completed", None)


def test_out_of_memory_error_suggests_auto_or_activation_checkpointing(cli):
    fixed = cli(*using(MemoryLimited), "+recipe.most=3").expect(1)
    assert "out of memory. Try train.micro_batch_size=auto" in fixed.text
    hopeless = cli(*using(MemoryLimited), *AUTO, "+recipe.most=0", "hardware.devices=2").expect(1)
    assert "even with one sample per pass" in hopeless.text
    assert "out of memory. Try train.activation_checkpointing=true" in hopeless.text
    cli("resume", "recipe.most=24", "train.steps=3").expect(0)


class Signalled(MemoryLimited):
    def loss(self, model, batch):
        if self.step == 6 and len(batch[0]) > self.later and os.environ["RANK"] == "1":
            os.kill(os.getpid(), signal.SIGTERM)
        return super().loss(model, batch)


def test_stop_signal_survives_an_out_of_memory_restart(cli):
    asked = [*using(Signalled), "+recipe.later=7", "hardware.devices=2"]
    assert cli.train("run", *asked, *AUTO, status=75).checkpoints == ["step-000005"]


class Shuffling(IterableDataset):
    def __init__(self):
        self.own, self.data = random.SystemRandom(), recipes.points(480)

    def __iter__(self):
        return (self.data[index] for index in self.own.sample(range(480), 480))


class Streaming(MemoryLimited):
    def train_data(self):
        return Shuffling()


def test_retry_on_an_unrepeatable_stream_gets_a_notice(train):
    run = train(*using(Streaming), *AUTO, "+recipe.later=12")
    assert any("samples may be lost or repeated" in notice for notice in run.record["notices"])


class Capped(recipes.Line):
    """Each sample takes 100 MB in a pass, and the process may take 700 MB more than it has."""

    def model(self):
        limit = psutil.Process().memory_info().data + 700 * 10**6
        resource.setrlimit(resource.RLIMIT_DATA, (limit, resource.RLIM_INFINITY))
        return super().model()

    def loss(self, model, batch):
        held = torch.empty(len(batch[0]), 25 * 10**6)
        return {"loss": nn.functional.mse_loss(model(batch[0]), batch[1]), "size": len(held)}


@pytest.mark.parametrize("ranks", [1, 2])
def test_micro_batch_size_is_found_under_a_real_memory_limit(cli, ranks):
    run = cli.train("run", *using(Capped), "+recipe.size=48", *AUTO, f"hardware.devices={ranks}")
    expected = plain_run(MemoryLimited, SETTING)
    assert run.record["micro_batch_size"] == 6
    assert update_error(run.weights, expected.weights, expected.initial) < 1e-5
