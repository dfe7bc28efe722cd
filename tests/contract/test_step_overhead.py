"""Profiles and counts of FLOPs are right, change nothing, and a step reads the device once."""

import json
import sys
from collections import Counter

import pytest
import torch

from launcher.base.errors import Refusal
from launcher.distributed import world
from launcher.hardware.cuda import known_tflops
from launcher.model.flops import FlopCounterMode
from tests import recipes, wide
from tests.hazards import using
from tests.support.cells import engines, over
from tests.support.plain import Setting
from tests.support.ranks import plan_for
from tests.support.results import assert_identical

GPT = [*using(wide.Gpt), *Setting("adamw", batch_size=8, steps=5).overrides()]
# For one sample: 6 per weight of a product and token, and 12 per layer, pair of tokens and width.
FLOPS = 6 * 6 * (2 * 12 * 16**2 + 16 * 12) + 12 * 2 * 6**2 * 16


def first_flops(run, ranks=1):
    row = run.rows[0]
    return row["tflops"] * 1e12 * ranks / row["samples_per_s"]


class Uniform(wide.Gpt):
    def weight(self, batch):
        return batch[0].numel()


@pytest.mark.matrix(but=["ddp", "deepspeed3"])
@over(ranks=[2], keep=engines("32", "16"))
def test_profiling_and_counting_change_nothing(train, cell, ranks):
    arguments = [*GPT, *using(Uniform), *cell.overrides(), "train.activation_checkpointing=true"]
    run = train(*arguments, "hardware.peak_tflops=2", "train.profile=[2,3]", ranks=ranks)
    assert_identical(run.weights, train(*arguments, ranks=ranks).weights)
    assert first_flops(run, ranks) == pytest.approx(FLOPS)
    assert run.column("mfu") == pytest.approx([tflops / 2 for tflops in run.column("tflops")])
    for rank in range(ranks):
        events = json.loads((run.path / f"profile/rank-{rank}.json").read_text())["traceEvents"]
        names = {event.get("name", "") for event in events}
        assert {name for name in names if name.startswith("step ")} == {"step 2", "step 3"}
    summary = (run.path / "profile/summary.txt").read_text()
    assert "Steps 2 to 3" in summary and "aten::mm" in summary


@pytest.mark.matrix
def test_compilation_is_counted_alike(train):
    arguments = [*GPT, *using(Uniform), "train.compile=true"]
    run = train(*arguments, "hardware.peak_tflops=2")
    assert first_flops(run) == pytest.approx(FLOPS)
    assert_identical(run.weights, train(*arguments).weights)


def test_an_rnn_counts_as_its_products_would():
    rnn, counter = torch.nn.LSTM(8, 16, num_layers=2, bidirectional=True), FlopCounterMode()
    with counter:
        rnn(torch.ones(5, 3, 8, requires_grad=True))[0].sum().backward()
    assert counter.total == 6 * 5 * 3 * sum(p.numel() for p in rnn.parameters() if p.ndim == 2)


@pytest.mark.cpu_only  # a GPU's peak is known by its name
def test_without_a_known_peak_nothing_is_counted_and_a_late_profile_is_named(train):
    run = train(*GPT, "train.profile=9")
    assert run.column("mfu") == [] and not (run.path / "profile").exists()
    assert any("after the run's last step" in notice for notice in run.record["notices"])
    assert (
        "Steps 4 to 5"
        in (train(*GPT, "train.profile=[4,9]").path / "profile/summary.txt").read_text()
    )
    with pytest.raises(Refusal, match="the first and the last"):
        plan_for("train.profile=[3,2]")


@pytest.mark.parametrize(
    ("gpu", "peak"),
    [
        ("NVIDIA H100 80GB HBM3", 989),
        ("NVIDIA H100 PCIe", 756),
        ("NVIDIA A100-SXM4-80GB", 312),
        ("NVIDIA A100-SXM4-80GB MIG 1g.10gb", None),
        ("NVIDIA RTX A1000", None),
    ],
)
def test_a_gpus_peak_is_found_by_its_name(gpu, peak):
    assert known_tflops(gpu, torch.bfloat16, tf32=False) == peak


READS = ("item", "tolist", "numpy", "__bool__", "__float__", "__int__")
MESSAGES = ("all_reduce", "all_gather", "all_gather_object", "broadcast", "gather_object")


class Counting(recipes.Line):
    """Counts the launcher's own reads of tensors and messages, from step 11 to step 15."""

    def __init__(self):
        super().__init__(size=400)
        self.calls, self.undo = Counter(), []

    def count(self, owner, name, kind):
        original = getattr(owner, name)

        def counted(*args, **kwargs):
            caller = sys._getframe(1).f_globals["__name__"]
            self.calls[kind] += caller.startswith("launcher.") and not caller.startswith(
                "launcher.data"
            )
            return original(*args, **kwargs)

        self.undo.append((owner, name, vars(owner).get(name)))
        setattr(owner, name, counted)

    def loss(self, model, batch):
        if model.training and self.step == 11:
            for name in READS:
                self.count(torch.Tensor, name, "reads")
            for name in MESSAGES:
                self.count(torch.distributed, name, "messages")
            self.count(world, "all_gather_into", "messages")
        while self.step == 15 and self.undo:
            owner, name, original = self.undo.pop()
            setattr(owner, name, original) if original else delattr(owner, name)
        return {
            **super().loss(model, batch),
            **{k: self.calls[k] / 4 for k in ("reads", "messages")},
        }


class Weighing(Counting):
    def weight(self, batch):
        return len(batch[0])


@pytest.mark.parametrize(("recipe", "extra"), [(Counting, 0), (Weighing, 1)])
@over(ranks=[1, 2], keep=engines("32", "16"))
def test_a_step_reads_the_device_once(train, cell, ranks, recipe, extra):
    run = train(
        *using(recipe),
        *cell.overrides(),
        "train.steps=15",
        "train.batch_size=4",
        "train.log_every=15",
        ranks=ranks,
    )
    # Only the ranks can tell each other what `weight` has counted.
    assert run.column("reads")[-1] == 1 + extra * (ranks > 1)
    most = 1 + extra * (cell.strategy != "ddp") if ranks > 1 else 0
    assert run.column("messages")[-1] == most
