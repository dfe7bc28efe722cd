"""`estimate`, against what torch's profiler sees the allocator do in real runs."""

import json
import os

import pytest
import torch
from launcher.recipes.gpt import GPT
from torch.nn import functional
from torch.utils.data import TensorDataset

from launcher import Recipe, after_step, context
from tests import recipes, wide
from tests.hazards import using
from tests.hf import models
from tests.support.cells import only_on_gpus

pytestmark = pytest.mark.slow


class Text(Recipe):
    def __init__(self, width=128, layers=4, watched=False):
        self.width, self.layers = width, layers
        self.watching = None
        if watched and os.environ["RANK"] == "0":
            self.watching = torch.profiler.profile(profile_memory=True)
            self.watching.start()

    def model(self):
        return GPT(64, self.layers, 4, self.width, 32, 0.0)

    def train_data(self):
        return TensorDataset(torch.randint(64, (64, 32)))

    def loss(self, model, batch):
        if self.watching and self.step == 4:
            self.watching.stop()
            self.watching.export_chrome_trace(str(context.folder / "trace.json"))
            self.watching = None
        return functional.cross_entropy(model(batch[0]).transpose(1, 2), batch[0])


def allocators_peak(run):
    events = json.loads((run.path / "trace.json").read_text())["traceEvents"]
    return max(e["args"]["Total Allocated"] for e in events if e.get("name") == "[memory]")


def is_estimated(cell):
    return not cell.offload and cell.engine not in ("single", "deepspeed0")


def estimate(cli, *arguments):
    return json.loads(cli("estimate", "--json", *arguments).expect(0).out)


@pytest.mark.matrix(but=["micro_batch_size"])
@pytest.mark.parametrize(
    "how",
    [
        "train.batch_size=8",
        "train.batch_size=8 hardware.devices=2 train.micro_batch_size=2",
        "train.batch_size=8 hardware.devices=2 strategy=fsdp",
        "hardware.devices=2 strategy=fsdp precision=bf16 train.activation_checkpointing=true",
        "train.batch_size=8 train.activation_checkpointing=selective",
        "train.batch_size=8 train.activation_checkpointing=2",
    ],
)
@pytest.mark.cpu_only
def test_estimated_peak_is_within_ten_percent_on_a_cpu(cli, how):
    arguments = [*using(Text), "train.steps=4", *how.split()]
    found = estimate(cli, *arguments)
    run = cli.train("run", *arguments, "+recipe.watched=true")
    tensors = found["peak_memory"] - found["memory"]["process"]
    assert tensors == pytest.approx(allocators_peak(run), rel=0.1)
    assert found["parameters"] == run.record["parameters"]
    assert found["from_formula"] == (["gradients"] if "micro" in how else [])


@pytest.mark.matrix(but=["fsdp-bf16-x2*1", "deepspeed3-bf16-x2*2"])
@pytest.mark.gpu_only(simulated=True)
@pytest.mark.parametrize("passes", [1, 2])
@only_on_gpus(ranks=[2], keep=lambda c: c.precision in ("32", "bf16") and is_estimated(c))
def test_estimated_peak_is_within_ten_percent_on_simulated_gpus(cli, cell, ranks, passes):
    arguments = [*using(Text), *cell.overrides(), "hardware=cuda", f"hardware.devices={ranks}"]
    arguments += ["train.steps=2", f"train.batch_size={4 * passes}", "train.micro_batch_size=2"]
    arguments += ["train.ema=0.9"] * (passes == 2)
    found, run = estimate(cli, *arguments), cli.train("run", *arguments)
    assert found["peak_memory"] == pytest.approx(run.record["peak_memory"], rel=0.1)


@pytest.mark.cpu_only
def test_huge_model_is_estimated_for_gpus_that_the_machine_lacks(cli):
    huge = [*using(Text), "+recipe.width=32768", "+recipe.layers=2", "hardware=cuda"]
    found = estimate(
        cli, *huge, "strategy=fsdp", "hardware.nodes=8", "hardware.devices=8", "train.batch_size=64"
    )
    count, products = found["parameters"], 2 * 12 * 32768**2 + 64 * 32768
    assert count > 25e9 and found["memory"]["optimizer"] == pytest.approx(8 * count / 64, rel=0.01)
    assert found["flops_per_step"] == 64 * 32 * (6 * products + 12 * 2 * 32 * 32768)
    assert not (cli.folder / "outputs").exists()


@pytest.mark.cpu_only
def test_estimate_says_whether_the_run_fits_and_suggests_overrides(cli):
    arguments = [*using(Text), "+recipe.width=4096", "+recipe.layers=2", "hardware=cuda"]
    arguments += ["hardware.devices=4", "train.batch_size=8", "strategy=ddp"]
    assert estimate(cli, *arguments, "--memory", "24GB")["fits"] is True
    found = estimate(cli, *arguments, "--memory=7GB")
    way = found["would_fit"][0]["overrides"]
    assert found["fits"] is False and way[0] == "strategy=fsdp"
    assert "\nfits: " in cli("estimate", *arguments, *way, "--memory=7GB").expect(0).out
    cli("estimate", "--memory", "80").refused("Give it a unit")


@pytest.mark.cpu_only
def test_untraceable_engine_falls_back_to_formulas(cli):
    zero = ["strategy=deepspeed", "precision=bf16", "hardware.devices=4"]
    found = estimate(cli, *using(Text), *zero)
    count, memory = found["parameters"], found["memory"]
    assert found["from_formula"] == ["weights", "gradients", "optimizer", "buffers"]
    assert (memory["weights"], memory["gradients"]) == (2 * count + count, count / 2)
    assert memory["optimizer"] == pytest.approx(2 * count, rel=0.01)
    offloaded = estimate(cli, *using(Text), *zero, "hardware=cuda", "strategy.offload=true")
    assert "lower bound" in offloaded["notes"][0] and offloaded["memory"]["optimizer"] == 0


class Clamping(Text):
    @after_step
    def clamp(self, model):
        for parameter in model.parameters():
            parameter.clamp_(-1, 1)


@pytest.mark.cpu_only
def test_weights_that_are_gathered_after_a_step_are_counted(cli):
    found = estimate(cli, *using(Clamping), "strategy=fsdp", "hardware=cuda", "hardware.devices=8")
    assert found["memory"]["after_step"] == 4 * found["parameters"] < found["peak_memory"]


class Routed(recipes.Line):
    def loss(self, model, batch):
        outputs = model(batch[0])
        return outputs[outputs > 0].mean()


@pytest.mark.cpu_only
def test_data_dependent_step_falls_back_to_formulas(cli):
    shown = cli("estimate", *using(Routed), "--memory=9GB").expect(0).out
    assert "FLOPs per step (formula)" in shown and "traced  " not in shown
    assert f"cannot be traced (at {__file__}:" in shown and "\ncannot tell" in shown


@pytest.mark.cpu_only
def test_wrong_tensor_parallel_plan_is_refused(cli):
    split = ["strategy=fsdp", "hardware.devices=2", "strategy.tensor_parallel=2"]
    wrong = "strategy.tensor_plan={blocks.*.mlp_in:colwise}"
    assert (
        "runs with whole blocks, but" in cli("estimate", *using(Text), *split, wrong).expect(2).err
    )


@pytest.mark.parametrize(
    "arguments",
    [
        ["recipe=tangle", "strategy=fsdp", "hardware.devices=2"],
        ["recipe=gan", "train.ema=0.9"],
        ["recipe=contrastive", "hardware.devices=2", "optimizer=muon"],
        [
            *using(wide.Pretrained),
            "+recipe.lora=true",
            "strategy=fsdp",
            "hardware.devices=4",
            "strategy.tensor_parallel=2",
        ],
    ],
    ids=["masks", "phases", "gather", "split-lora"],
)
@pytest.mark.cpu_only
def test_other_kinds_of_recipe_are_traced(cli, arguments):
    found = estimate(cli, *arguments)
    assert "activations" not in found["from_formula"], found["notes"]
    assert found["flops_per_step"] > 0 and found["memory"]["optimizer"] > 0


@pytest.mark.cpu_only
def test_lora_fine_tuning_and_a_lightning_module_are_traced(cli, tmp_path):
    tuning = models.tuning(models.save(tmp_path / "model"), "recipe.lora.rank=2")
    sharded = ["strategy=fsdp", "hardware.devices=2", "hardware=cuda", "precision=bf16"]
    module = "tests.lightning.modules"
    lightning = ["recipe=lightning", f"recipe.module._target_={module}.Plain"]
    lightning += [f"recipe.datamodule._target_={module}.Points"]
    for arguments in ([*tuning, "recipe.packing=true", *sharded], lightning):
        found = estimate(cli, *arguments)
        assert found["from_formula"] == [], found["notes"]
        assert found["flops_per_step"] > 0
