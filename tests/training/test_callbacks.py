"""Callbacks: their order, their state across resumes, and what `context` does for them."""

import json
import os
import time
from collections import defaultdict

import pytest
import torch
from torch.utils.data import Dataset

from launcher import Callback, after_step, context
from launcher.base.errors import Failure, Refusal
from tests import recipes
from tests.hazards import Hazard, using
from tests.support.cells import engines, over
from tests.support.results import assert_identical

pytestmark = pytest.mark.slow

# 28 samples make epochs of 3 steps.
SHORT = [
    *using(Hazard),
    "train.steps=7",
    "train.batch_size=10",
    "optimizer=sgd",
    "optimizer.lr=0.1",
]


def callback(kind, name="own", **arguments):
    target = f"+callbacks.{name}._target_={kind.__module__}.{kind.__name__}"
    return [target, *(f"+callbacks.{name}.{key}={value}" for key, value in arguments.items())]


def rank():
    return torch.distributed.get_rank() if torch.distributed.is_initialized() else 0


class Diary(Callback):
    """Its state is every call that it has had, and a tensor."""

    def __init__(self):
        self.calls, self.total = [], torch.zeros(2)

    def note(self, what):
        self.calls.append(f"{what} {context.step}/{context.epoch}")

    def on_epoch_start(self):
        self.note("epoch")

    def on_epoch_end(self):
        self.note("epoch end")

    def on_step_start(self):
        self.note("step")

    def on_step_end(self, metrics):
        self.note("step end")
        self.total += metrics["loss"]

    def on_evaluation_start(self):
        self.note("evaluation")

    def on_evaluation_end(self, metrics):
        assert "eval_loss" in metrics
        self.note("evaluation end")

    def on_train_end(self):
        written = {"calls": self.calls, "total": self.total[0].item()}
        (context.folder / f"diary-{rank()}.json").write_text(json.dumps(written))

    def state_dict(self):
        return {"calls": self.calls, "total": self.total}

    def load_state_dict(self, state):
        self.calls, self.total = state["calls"], state["total"]


def diary(run, rank=0):
    return json.loads((run.path / f"diary-{rank}.json").read_text())


def test_hooks_come_in_order_and_change_nothing(train):
    arguments = [*SHORT, "train.steps=4", "train.eval_every=epoch"]
    run = train(*arguments, *callback(Diary))
    steps = [f"step{end} {step}/0" for step in (1, 2, 3) for end in ("", " end")]
    assert diary(run)["calls"] == [
        *("epoch 0/0", *steps, "evaluation 3/0", "evaluation end 3/0", "epoch end 3/0"),
        *("epoch 3/1", "step 4/1", "step end 4/1"),
        *("evaluation 4/1", "evaluation end 4/1", "epoch end 4/1"),
    ]
    assert diary(run)["total"] == pytest.approx(sum(run.column("loss")))
    assert_identical(run.weights, train(*arguments).weights)


@pytest.mark.parametrize("every", [2, "epoch"])
def test_state_is_that_of_an_undisturbed_run_wherever_the_stop_comes(train, every):
    arguments = [*SHORT, f"train.eval_every={every}", "checkpoint.every=3", *callback(Diary)]
    expected = diary(train(*arguments))
    for polls in range(0, 13, 2 if every == 2 else 1):
        stopped = train(*arguments, stop_after=polls)
        assert stopped.record["state"] == "stopped"
        assert diary(train(*arguments, resume=stopped)) == expected, polls


def test_state_survives_a_resume_under_another_strategy_and_world_size(train):
    arguments = [*SHORT, *callback(Diary)]
    expected = diary(train(*arguments))
    stopped = train(*arguments, "strategy=fsdp", ranks=2, stop_after=5)
    resumed = train(*arguments, "strategy=colossalai", ranks=3, resume=stopped)
    assert 0 < resumed.record["first_step"] < 7
    for number in range(3):
        assert diary(resumed, number)["calls"] == expected["calls"]
        assert diary(resumed, number)["total"] == pytest.approx(expected["total"], rel=1e-5)


class FailingOnce(Hazard):
    def loss(self, model, batch):
        assert self.step != 5 or not model.training or (context.folder / "checkpoints").exists()
        return super().loss(model, batch)


def test_an_emergency_checkpoint_has_the_state_from_before_the_failed_step(train):
    arguments = [*SHORT, *using(FailingOnce), *callback(Diary)]
    with pytest.raises(RuntimeError, match="AssertionError"):
        train(*arguments)
    assert train.last.checkpoints == ["step-000004"]
    assert diary(train(*arguments, resume=train.last)) == diary(train(*SHORT, *callback(Diary)))


class OnLastRank(Callback):
    """Does one thing at step 3, on the last rank alone."""

    def __init__(self, action: str):
        self.action = action

    def on_step_end(self, metrics):
        size = torch.distributed.get_world_size() if torch.distributed.is_initialized() else 1
        if context.step == 3 and rank() == size - 1:
            getattr(self, self.action)(metrics)

    def stop(self, metrics):
        context.stop("out of budget")

    def save(self, metrics):
        context.save()

    def log(self, metrics):
        context.log("doubled", 2 * metrics["loss"])

    def fail(self, metrics):
        raise ValueError("a fault of the callback's")

    def whole(self, metrics):
        with context.whole_model():
            pass


@pytest.mark.parametrize("ranks", [1, 2])
def test_one_rank_can_complete_the_run(train, ranks):
    arguments = [*SHORT, "scheduler=constant", "train.log_every=100"]
    run = train(*arguments, *callback(OnLastRank, action="stop"), ranks=ranks)
    assert (run.record["state"], run.record["step"]) == ("completed", 3)
    assert "out of budget" in run.record["reason"] and len(run.column("eval_loss")) == 1
    assert_identical(run.weights, train(*arguments, "train.steps=3", ranks=ranks).weights)
    # A job that is started again, as after a kill in the export, does not train on.
    again = train(*arguments, *callback(OnLastRank, action="stop"), ranks=ranks, resume=run)
    assert again.record["step"] == 3
    longer = train(*arguments, "train.steps=9", ranks=ranks, resume=run)
    assert longer.record["step"] == 9


def test_one_rank_can_save_and_can_read_and_log_the_global_metrics(train):
    both = [*callback(OnLastRank, "a", action="save"), *callback(OnLastRank, "b", action="log")]
    run = train(*SHORT, "train.log_every=100", *both, ranks=2)
    assert run.checkpoints == ["step-000003", "step-000007"]
    (row,) = (row for row in run.rows if "doubled" in row)
    assert (row["step"], row["doubled"]) == (3, 2 * row["loss"])
    assert row["loss"] == pytest.approx(train(*SHORT).column("loss")[2], rel=1e-5)


@pytest.mark.parametrize(
    ("action", "error", "message"),
    [("fail", RuntimeError, "a fault of the callback's"), ("whole", Failure, "on only some ranks")],
)
def test_a_fault_on_one_rank_stops_all_and_saves_the_step(train, action, error, message):
    with pytest.raises(error, match=message):
        train(*SHORT, *callback(OnLastRank, action=action), ranks=2)
    assert train.last.checkpoints == ["step-000003"] and len(train.last.column("loss")) == 3


class Asking(Hazard):
    def loss(self, model, batch):
        if self.step == 4 and os.environ.get("RANK") == "1" and not context.is_filler:
            context.stop("asked by the loss")
        return super().loss(model, batch)

    @after_step("gain")
    def note(self, model):
        if self.step == 2:
            context.log("gain", model.gain.sum())


def test_a_recipe_can_stop_from_its_loss_and_log_after_a_step(train):
    run = train(*SHORT, *using(Asking), "train.log_every=100", "strategy=fsdp", ranks=2)
    assert (run.record["state"], run.record["step"]) == ("completed", 4)
    assert [row["step"] for row in run.rows if "gain" in row] == [2]
    assert [row["step"] for row in run.rows if "loss" in row] == [1, 2, 4]


class Reading(Callback):
    def __init__(self, writes: bool = False):
        self.writes = writes

    def on_step_end(self, metrics):
        with context.whole_model() as model:
            weight = model.blocks[0].weight
            if self.writes:
                weight.mul_(2)
            context.log("norm", weight.float().norm())
            context.log("output", model(torch.ones(1, 4, device=weight.device)).float().sum())


@pytest.mark.matrix(but=["fsdp*cuda", "colossalai2*cpu", "gemini*cpu"])
@over(ranks=[2], keep=engines("32", "16"))
def test_the_whole_model_has_the_master_weights_and_can_be_called(train, cell, ranks):
    arguments = [*SHORT, "train.steps=3", *cell.overrides()]
    run = train(*arguments, *callback(Reading), ranks=ranks)
    assert_identical(run.weights, train(*arguments, ranks=ranks).weights)
    model = Hazard().model()
    model.load_state_dict(run.weights)
    assert run.column("norm")[-1] == pytest.approx(model.blocks[0].weight.norm().item(), rel=1e-6)
    expected = model(torch.ones(1, 4)).sum().item()
    assert run.column("output")[-1] == pytest.approx(expected, abs=cell.tolerance)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_a_write_to_the_whole_model_stops_the_run_and_is_not_saved(train, strategy):
    arguments = [*SHORT, f"strategy={strategy}"]
    with pytest.raises(Failure, match=r"changes or freezes blocks\.0\.weight"):
        train(*arguments, *callback(Reading, writes=True), ranks=2)
    resumed = train(*arguments, ranks=2, resume=train.last)
    assert resumed.record["first_step"] == 1
    assert_identical(resumed.weights, train(*arguments, ranks=2).weights)


class Idle(Callback):
    def on_step_end(self, metrics):
        self.metrics = metrics

    def on_train_end(self):
        self.metrics["loss"]


@pytest.mark.cpu_only
def test_metrics_that_were_not_read_in_time_and_wrong_settings_are_explained(train):
    with pytest.raises(Failure, match=r"Keep dict\(metrics\)"):
        train(*SHORT, *callback(Idle))
    with pytest.raises(Refusal, match=r"must be a subclass of launcher\.Callback"):
        train(*SHORT, *callback(Hazard))
    with pytest.raises(Refusal, match=r"callbacks\.own\.write\b"):
        train(*SHORT, *callback(Reading, write=True))
    assert train(*SHORT, *callback(Idle), "callbacks.own=null").record["state"] == "completed"


class Scaled(Dataset):
    def __init__(self):
        self.points, self.scale, self.length = recipes.points(28), 1.0, 28

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        x, y, number = self.points[index]
        return x, self.scale * y, number


class WithCurriculum(Hazard):
    def train_data(self):
        Curriculum.data = Scaled()
        return Curriculum.data


class Curriculum(Callback):
    def __init__(self, stops_at: int = 0, shortens: bool = False):
        self.stops_at, self.shortens = stops_at, shortens

    def on_train_start(self):
        self.data.scale = 0.5

    def on_epoch_start(self):
        self.data.scale *= 1.5
        self.data.length -= self.shortens * context.epoch

    def on_epoch_end(self):
        self.data.scale += 0.25
        if context.step == self.stops_at:
            context.stop("enough")


CURRICULUM = [*SHORT, *using(WithCurriculum), "scheduler=constant"]


def test_changes_to_the_data_reach_workers_and_are_made_once_across_resumes(train):
    arguments = [*CURRICULUM, *callback(Curriculum)]
    expected = train(*arguments).weights
    assert not torch.equal(expected["gain"], train(*CURRICULUM).weights["gain"])
    assert_identical(train(*arguments, "train.workers=1").weights, expected)
    for polls in (2, 5, 6):
        resumed = train(*arguments, resume=train(*arguments, stop_after=polls))
        assert_identical(resumed.weights, expected)
    ended = train(*CURRICULUM, "train.steps=5", *callback(Curriculum, stops_at=3))
    assert_identical(train(*arguments, resume=ended).weights, expected)


def test_a_change_to_the_length_of_the_data_stops_the_run(train):
    with pytest.raises(Failure, match="had 28 samples, and a callback has made that 27"):
        train(*CURRICULUM, *callback(Curriculum, shortens=True))
    assert train.last.checkpoints == ["step-000003"]


class Unsaveable(Callback):
    def __init__(self, since: int):
        self.since = since

    def on_epoch_end(self):
        pass

    def state_dict(self):
        odd = {"odd": object()} if context.step >= self.since else {}
        return {"counts": defaultdict(lambda: 0), "folder": context.folder, **odd}


def test_state_that_cannot_be_saved_fails_at_once_or_else_costs_only_itself(train):
    with pytest.raises(Failure, match=r"state_dict\(\) of callbacks\.own\['odd'\]"):
        train(*SHORT, *callback(Unsaveable, since=0))
    run = train(*SHORT, *callback(Unsaveable, since=5))
    assert run.checkpoints == ["step-000007"]
    assert "checkpoints lack the state of callbacks.own" in str(run.record["notices"])


class Stalling(Callback):
    def on_step_end(self, metrics):
        if context.step == 4 and rank() == 0:
            time.sleep(600)


@pytest.mark.cpu_only
def test_a_hook_that_hangs_does_not_cost_the_completed_steps(cli):
    arguments = [*SHORT, *callback(Stalling), "hardware.devices=2", "train.timeout=8"]
    assert cli.train("run", *arguments, status=1).checkpoints == ["step-000004"]
