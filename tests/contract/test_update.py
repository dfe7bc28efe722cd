"""The update matches plain PyTorch on the global batch, for every strategy and precision."""

import math

import pytest
import torch

from launcher.base.errors import Failure
from tests import recipes
from tests.support.cells import one_of_each, over
from tests.support.plain import Setting, plain_run
from tests.support.results import update_error

DTYPES = {"32": "float32", "16": "float16", "bf16": "bfloat16"}


def tangle(train, cell, ranks, setting, *more):
    dtype = DTYPES[cell.precision.removesuffix("-true")]
    inputs = dtype if cell.precision.endswith("-true") else "float32"
    recipe = ["recipe=tangle", "+recipe.poison=2", f"+recipe.inputs_as={inputs}"]
    growth = ["precision.growth_interval=3"] * cell.is_fp16
    run = train(*cell.overrides(), *setting.overrides(), *recipe, *growth, *more, ranks=ranks)
    assert run.record["compute_dtype"] == dtype
    return run, plain_run(recipes.Tangle, setting, poison=2)


def assert_matches(run, expected, tolerance):
    assert update_error(run.weights, expected.weights, expected.initial) < tolerance
    assert run.column("skipped") == [row["skipped"] for row in expected.rows]
    assert run.column("lr") == pytest.approx([row["lr"] for row in expected.rows])
    for name in ("loss", "grad_norm"):
        wanted = [row[name] for row in expected.rows]
        near = [pytest.approx(x, rel=2 * tolerance) if math.isfinite(x) else None for x in wanted]
        assert run.column(name) == near


@pytest.mark.every_engine
@over(ranks=[1, 2, 3])
def test_update_matches_plain_pytorch_on_the_global_batch(train, cell, ranks):
    # With 3 ranks, an epoch's last batch of 2 leaves one of them nothing.
    micro = f"train.micro_batch_size={'null' if ranks == 3 else 2}"
    run, expected = tangle(train, cell, ranks, Setting(), micro)
    assert_matches(run, expected, cell.tolerance)
    assert sum(row["grad_norm"] > 0.5 for row in expected.rows) >= 6, "too few steps are clipped"

    # Step 2 overflows on one rank only, and the scale grows after steps 5 and 8.
    scales = [256, 256, 128, 128, 128, 256, 256, 256, 512] if cell.is_fp16 else [1] * 9
    assert run.column("loss_scale") == scales
    assert (run.record["step"], run.record["updates"]) == (9, 8)

    weights, master = run.weights, getattr(torch, run.record["master_dtype"])
    assert weights.keys() == expected.weights.keys()
    assert master == torch.float32 or cell.precision.endswith("-true")
    assert {weights[name].dtype for name in expected.initial} == {master}
    assert torch.equal(weights["frozen.weight"], expected.weights["frozen.weight"].to(master))
    assert torch.equal(weights["head.weight"], weights["embedding.weight"])
    assert torch.equal(weights["constant"], torch.tensor(257.0))

    recipe = recipes.Tangle()
    model = recipe.model().eval()
    model.load_state_dict(weights)
    batch = recipe.collate(recipe.eval_data())
    with torch.no_grad():
        wanted = recipe.loss(model, batch) | recipe.score(recipe.predict(model, batch))
    last = run.rows[-1]
    assert last["eval_places"] == pytest.approx(wanted["places"].item(), rel=1e-6)
    for name in ("loss", "spread"):
        assert last[f"eval_{name}"] == pytest.approx(wanted[name].item(), rel=cell.tolerance)


@pytest.mark.matrix(
    but=["deepspeed2-16-x2-cpu", "colossalai2-16-x2-cpu", "fsdp-bf16-x1-cuda", "gemini-bf16-x1-cpu"]
)
@over(ranks=[1, 2], keep=lambda cell: not cell.offload)
def test_adamw_update_matches_plain_pytorch(train, cell, ranks):
    assert_matches(*tangle(train, cell, ranks, Setting("adamw")), cell.tolerance)


@pytest.mark.matrix(but=["colossalai2*cpu-value", "fsdp*cpu-norm"])
@pytest.mark.parametrize(
    "setting",
    [Setting("adamw", clip_value=0.02), Setting(clip_norm=None, clip_value=0.05)],
    ids=["norm-then-value", "value"],
)
@over(ranks=[2], keep=one_of_each("16"))
def test_clipping_by_value_matches_plain_pytorch(train, cell, ranks, setting):
    assert_matches(*tangle(train, cell, ranks, setting), cell.tolerance)


@pytest.mark.matrix(but=["ddp-32*cpu", "gemini*cpu"])
@over(ranks=[2], keep=lambda cell: not cell.offload and cell.precision in ("32", "bf16"))
def test_batch_norm_with_micro_batches_matches_plain_pytorch(train, cell, ranks):
    # Three micro-batches on two ranks: one runs a filler. Step 2 is skipped.
    setting = Setting(batch_size=12, micro_batch_size=4)
    arguments = ["recipe=normed", "+recipe.size=36", "+recipe.poison=2"]
    run = train(*cell.overrides(), *setting.overrides(), *arguments, ranks=ranks)
    expected = plain_run(recipes.Normed, setting, size=36, poison=2)
    assert update_error(run.weights, expected.weights, expected.initial) < cell.tolerance
    assert run.weights["0.1.running_var"].dtype == torch.float32
    assert run.weights["0.1.num_batches_tracked"] == expected.weights["0.1.num_batches_tracked"]


@pytest.mark.matrix(but=["fsdp*cpu", "deepspeed2*cpu", "gemini*cpu"])
@over(ranks=[1], keep=one_of_each("32", "16"))
def test_buffers_match_plain_pytorch_after_a_skipped_step_and_recomputation(train, cell, ranks):
    setting = Setting(batch_size=12, micro_batch_size=6)
    arguments = ["recipe=normed", "+recipe.size=36", "+recipe.poison=2"]
    recompute = "train.activation_checkpointing=true"
    run = train(*cell.overrides(), *setting.overrides(), *arguments, recompute, ranks=ranks)
    expected = plain_run(recipes.Normed, setting, size=36, poison=2).weights
    for name in ("running_mean", "running_var", "num_batches_tracked"):
        got, wanted = run.weights[f"0.1.{name}"], expected[f"0.1.{name}"]
        torch.testing.assert_close(got, wanted, rtol=0, atol=cell.tolerance)


@pytest.mark.matrix(but=["deepspeed2*cpu"])
@over(ranks=[2], keep=one_of_each("16"))
def test_activation_checkpointing_recomputes_blocks_and_keeps_the_update(train, cell, ranks):
    run, expected = tangle(train, cell, ranks, Setting(), "train.activation_checkpointing=true")
    assert_matches(run, expected, cell.tolerance)
    arguments = ["recipe=line", "recipe._target_=tests.recipes.Counted", "train.steps=3"]
    for recompute, passes in (("false", [0, 1, 2]), ("true", [0, 2, 4])):
        setting = f"train.activation_checkpointing={recompute}"
        assert train(*cell.overrides(), *arguments, setting, ranks=ranks).column("passes") == passes


@pytest.mark.parametrize("special", [-1, 12], ids=["never", "on-one-rank"])
@over(ranks=[2], keep=one_of_each("32", "16"))
def test_unused_parameter_matches_plain_pytorch_or_raises(train, cell, ranks, special):
    arguments = [*cell.overrides(), *Setting().overrides(), "recipe=unused"]
    arguments.append(f"+recipe.special={special}")
    # Stage 3 gathers each module by itself, so all ranks must call the same ones.
    if cell.strategy == "colossalai_gemini" or (cell.engine == "deepspeed3" and special > 0):
        with pytest.raises(Failure, match=r"(reaches|needs)(,? rare\.(weight|bias)){2}"):
            train(*arguments, ranks=ranks)
    else:
        expected = plain_run(recipes.Unused, Setting(), special=special)
        assert_matches(train(*arguments, ranks=ranks), expected, cell.tolerance)


@over(ranks=[2], keep=one_of_each("32", "16"))
def test_in_place_change_of_a_blocks_output_matches_plain_pytorch(train, cell, ranks):
    run = train(*cell.overrides(), *Setting().overrides(), "recipe=in_place", ranks=ranks)
    assert_matches(run, plain_run(recipes.InPlace, Setting()), cell.tolerance)
