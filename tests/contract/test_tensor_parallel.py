"""Tensor parallelism matches plain PyTorch, and wrong plans are refused."""

import json

import pytest
from safetensors.torch import load_file

from launcher.base.errors import Failure, Refusal
from tests import wide
from tests.contract.test_update import assert_matches
from tests.hazards import using
from tests.support.cells import engines, over
from tests.support.plain import Setting, plain_run
from tests.support.ranks import plan_for
from tests.support.results import assert_identical, update_error

pytestmark = pytest.mark.slow

SPLIT = ["strategy=fsdp", "strategy.tensor_parallel=2"]
ADAMW = Setting("adamw")
GPT = [*using(wide.Gpt), *ADAMW.overrides()]
WIDE = [*using(wide.Wide), *Setting().overrides(), *SPLIT]


def error_between(run, other, recipe=wide.Gpt):
    return update_error(run.weights, other.weights, plain_run(recipe, ADAMW).initial)


def sizes(strategy):
    return {shard.name: shard.storage.numel() for shard in strategy.shards()}


@pytest.mark.matrix(but=["fsdp-32-x4-cpu", "fsdp-16-x2-cuda"])
@over(ranks=[2, 4], keep=lambda cell: cell.strategy == "fsdp")
def test_update_matches_plain_pytorch_and_weights_are_split(train, cell, ranks):
    how = [f"strategy.tensor_plan={wide.PLAN}", "+recipe.poison=2", "train.micro_batch_size=2"]
    run = train(*WIDE, *cell.overrides(), *how, ranks=ranks, measure=sizes)
    assert_matches(run, plain_run(wide.Wide, Setting(), poison=2), cell.tolerance)
    held = run.measured[0][0]
    assert held["blocks.0.up.weight"] == held["blocks.0.down.weight"] == 16 * 32 // ranks
    assert held["first.weight"] == 4 * 16 * 2 // ranks


@pytest.mark.matrix
@pytest.mark.parametrize(
    ("more", "nodes"),
    [("train.activation_checkpointing=true", 1), ("strategy.hybrid=true", 2)],
    ids=["recomputed", "hybrid"],
)
def test_shipped_gpt_matches_and_resumes_exactly(train, more, nodes):
    arguments, layout = [*GPT, *SPLIT, more], {"ranks": 4, "nodes": nodes}
    run = train(*arguments, **layout)
    assert_matches(run, plain_run(wide.Gpt, ADAMW), 1e-5)
    assert run.column("eval_loss") == pytest.approx(train(*GPT).column("eval_loss"), rel=1e-5)
    resumed = train(*arguments, **layout, resume=train(*arguments, **layout, stop_after=4))
    assert_identical(resumed.weights, run.weights)


@pytest.mark.matrix
def test_compile_matches_plain_pytorch(train):
    run = train(*GPT, *SPLIT, "train.compile=true", ranks=2)
    assert_matches(run, plain_run(wide.Gpt, ADAMW), 1e-5)


@pytest.mark.matrix(but=["llama-False"])
@pytest.mark.parametrize(
    ("kind", "lora"),
    [
        ("llama", False),
        pytest.param("qwen3", False, marks=pytest.mark.matrix),
        pytest.param("phi3", False, marks=pytest.mark.matrix),
        ("llama", True),
    ],
)
def test_transformers_model_is_split_by_its_own_plan(train, kind, lora):
    chosen = [*using(wide.Pretrained), f"+recipe.kind={kind}", f"+recipe.lora={lora}"]
    run = train(*chosen, *Setting().overrides(), *SPLIT, ranks=4, measure=sizes)
    assert_matches(run, plain_run(wide.Pretrained, Setting(), kind=kind, lora=lora), 1e-5)
    name = next(name for name in run.weights if "o_proj" in name)
    assert run.measured[0][0][name] * 4 == run.weights[name].numel()


@pytest.mark.matrix(but=["ddp*cpu"])
@over(ranks=[2], keep=engines("32", "16"))
def test_checkpoints_move_to_and_from_every_other_strategy(train, cell, ranks):
    run = train(*GPT, *SPLIT, ranks=4, stop_after=3)
    manifest = json.loads((run.path / "checkpoints/step-000003/manifest.json").read_text())
    assert manifest["format"] == 3
    train(*GPT, *cell.overrides(), ranks=ranks, resume=run, stop_after=3)
    train(*GPT, *SPLIT, ranks=2, resume=run)
    expected = plain_run(wide.Gpt, ADAMW)
    assert run.record["first_step"] == 6
    assert update_error(run.weights, expected.weights, expected.initial) < cell.tolerance


def test_optimizer_after_step_and_ema_see_full_matrices(train):
    whole = ["optimizer=custom", "optimizer._target_=torch.optim.Adafactor", "optimizer.lr=0.01"]
    arguments = [*using(wide.Clamped), *whole, "train.steps=6", "train.ema=0.5"]
    run = train(*arguments, *SPLIT, ranks=4, stop_after=3)
    run, plain = train(*arguments, *SPLIT, ranks=4, resume=run), train(*arguments)
    initial = plain_run(wide.Gpt, ADAMW).initial
    assert error_between(run, plain) < 1e-5
    averages = (load_file(each.path / "ema.safetensors") for each in (run, plain))
    assert update_error(*averages, initial) < 1e-5
    assert run.column("eval_ema_loss") == pytest.approx(plain.column("eval_ema_loss"), rel=1e-5)


def test_dropout_between_split_layers_trains_with_a_notice(train):
    run = train(*GPT, *SPLIT, "+recipe.dropout=0.2", ranks=2)
    assert run.record["updates"] == 9
    assert any("draws the same mask" in notice for notice in run.record["notices"])


ATTENTION = "blocks.*.attention_out:rowwise,blocks.*.heads:divide"
WRONG = {
    "fused": (
        wide.Gpt,
        f"{{blocks.*.query_key_value:colwise,{ATTENTION}}}",
        "attention_out is off",
    ),
    "heads": (
        wide.Gpt,
        "{blocks.*.query_key_value:'colwise:3',blocks.*.attention_out:rowwise}",
        "attention_out is off",
    ),
    "unpaired": (wide.Gpt, "{blocks.*.mlp_in:colwise}", "the pass fails"),
    "tied": (wide.Gpt, "{head:colwise_gather_output}", "would untie them"),
    "no layer": (wide.Gpt, "{norm:colwise}", "is a LayerNorm"),
    "mistyped": (wide.Gpt, "{block.*.mlp_in:colwise}", r"Did you mean blocks\.\*\.mlp_in"),
    "odd": (wide.Wide, "{blocks.*.side:colwise}", "has 1 outputs"),
    "no plan": (wide.Wide, "null", "has no layer of Mlp to split"),
}


@pytest.mark.parametrize("case", WRONG)
def test_wrong_plan_is_refused(train, case):
    recipe, plan, message = WRONG[case]
    with pytest.raises(Refusal, match=message):
        train(*using(recipe), *SPLIT, f"strategy.tensor_plan={plan}", ranks=2)


@pytest.mark.parametrize("precision", ["32", "bf16"])
def test_plan_with_an_operation_across_split_features_is_refused(train, precision):
    how = [f"strategy.tensor_plan={wide.PLAN}", "+recipe.between=softmax", f"precision={precision}"]
    with pytest.raises(Refusal, match=r"the input of blocks\.0\.down is off"):
        train(*WIDE, *how, ranks=2)


def test_plan_that_is_wrong_only_in_backward_raises(train):
    with pytest.raises(Failure, match=r"blocks\.1\.side\.\w+.* different gradients"):
        train(*WIDE, f"strategy.tensor_plan={wide.PLAN}", "+recipe.between=gate", ranks=2)


def test_all_reduce_of_already_complete_gradients_raises(train):
    plan = wide.PLAN.replace("}", ",last:replicated_with_grad_allreduce}")
    with pytest.raises(Failure, match=r"last\.weight are marked .* 2 times too large"):
        train(*WIDE, f"strategy.tensor_plan={plan}", ranks=2)


def test_small_loss_term_that_reads_split_activations_raises(train):
    with pytest.raises(Failure, match="compute different losses"):
        train(*WIDE, f"strategy.tensor_plan={wide.PLAN}", "+recipe.between=penalty", ranks=2)


def test_too_few_key_value_heads_are_refused(train):
    with pytest.raises(Refusal, match="Each rank needs whole heads"):
        train(*using(wide.Pretrained), "+recipe.kv_heads=1", *SPLIT, ranks=2)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ([*SPLIT, "hardware.devices=3"], "is no multiple"),
        (["strategy=deepspeed", SPLIT[1], "hardware.devices=2"], "Use strategy=fsdp"),
        ([*SPLIT, "hardware.devices=2", "strategy.tensor_plan={a:colwse}"], "Did you mean colwise"),
    ],
)
def test_invalid_layout_is_refused_before_any_rank_starts(overrides, message):
    with pytest.raises(Refusal, match=message):
        plan_for("hardware=cpu", *overrides)
