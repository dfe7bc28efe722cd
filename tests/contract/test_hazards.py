"""Recipes that an engine could get silently wrong either match plain PyTorch or raise an error.

Evaluating, saving and logging leave the training unchanged, and an error loses no finished step.
"""

import pytest
import torch

from launcher import Refusal
from launcher.base.errors import Failure
from tests import hazards
from tests.hazards import using
from tests.support.cells import engines, over
from tests.support.plain import Setting, plain_run
from tests.support.results import assert_identical, update_error

SETTING = Setting(batch_size=8)
ARGUMENTS = SETTING.overrides()
GEMINI = "colossalai_gemini"
SHARD_WEIGHTS = ("fsdp", "deepspeed3", GEMINI)
OUTSIDE = "is used outside the call of its own module .at .*hazards.py"

# For each recipe, the engines that must raise, and the message. All others match plain PyTorch.
EXPECTED_ERRORS = {
    hazards.Clamped: dict.fromkeys(["deepspeed3", GEMINI], "writes to gain"),
    hazards.Teacher: dict.fromkeys(["deepspeed3", GEMINI], "writes to teacher"),
    hazards.Assigned: dict.fromkeys(["deepspeed3", GEMINI], "writes to gain"),
    hazards.WrittenInBlock: dict.fromkeys(SHARD_WEIGHTS, r"blocks\.0\.weight"),
    hazards.WrittenInBackward: dict.fromkeys(SHARD_WEIGHTS, "writes to teacher"),
    hazards.WrittenThroughViews: dict.fromkeys(
        [*SHARD_WEIGHTS, "deepspeed1", "deepspeed2"], r"through self\.views|writes to last\.bias"
    ),
    hazards.FrozenForAMoment: {},
    hazards.InferringFirst: {},
    hazards.InferringAndFreezing: {},
    hazards.Hooked: {},
    hazards.HookedAfterAccumulation: {GEMINI: r"blocks\.0\.weight has a gradient hook"},
    hazards.HookedLate: {GEMINI: r"blocks\.0\.weight has a gradient hook"},
    hazards.HookedOnNode: dict.fromkeys(["fsdp", GEMINI], "gain has a hook on its autograd node"),
    hazards.Logged: {"deepspeed3": OUTSIDE},
    hazards.LoggedAsNumber: dict.fromkeys(["fsdp", "deepspeed3"], OUTSIDE),
    hazards.Penalised: {"fsdp": "reads a block's weights outside", "deepspeed3": OUTSIDE},
    hazards.Remembered: {"fsdp": "gain is used .* through a reference", "deepspeed3": OUTSIDE},
    hazards.Substituted: dict.fromkeys(["fsdp", "deepspeed3"], "functional_call"),
    hazards.Viewed: {},
    hazards.Copied: dict.fromkeys(SHARD_WEIGHTS, "copies its model .at .*hazards.py"),
    hazards.Strided: {},
    hazards.SlopePenalty: {GEMINI: "create_graph through"},
    hazards.KeepsNormFixed: {},
}
# Moving a model to a GPU leaves its old views and autograd nodes behind, under any engine.
EXPECTED_ERRORS_ON_GPUS = {
    hazards.WrittenThroughViews: r"through self\.views|writes to last\.bias",
    hazards.HookedOnNode: "gain has a hook on its autograd node",
}


def evaluated(recipe, weights):
    """The recipe's evaluation of some weights, in plain PyTorch."""
    recipe = recipe()
    model = recipe.model()
    model.load_state_dict(weights)
    batch = recipe.collate(list(recipe.eval_data()))
    with torch.no_grad():
        found = recipe.loss(model.eval(), batch)
        if isinstance(recipe, hazards.Generating):
            found |= recipe.score(recipe.predict(model, batch))
    return {
        f"eval_{name}": float(value.detach() if torch.is_tensor(value) else value)
        for name, value in found.items()
    }


def assert_matches_plain(run, recipe, tolerance, setting=SETTING):
    expected = plain_run(recipe, setting)
    assert update_error(run.weights, expected.weights, expected.initial) < tolerance
    for name in expected.weights.keys() - expected.initial.keys():
        torch.testing.assert_close(
            run.weights[name], expected.weights[name], rtol=0, atol=tolerance
        )
    for name, value in evaluated(recipe, run.weights).items():
        assert run.record["metrics"][name] == pytest.approx(value, rel=tolerance)


@pytest.mark.parametrize("recipe", EXPECTED_ERRORS, ids=lambda recipe: recipe.__name__)
@over(ranks=[2], keep=engines("32", "16"))
def test_recipe_matches_plain_pytorch_or_raises(train, cell, ranks, hardware, recipe):
    arguments = [*using(recipe), *ARGUMENTS, *cell.overrides()]
    on_gpus = EXPECTED_ERRORS_ON_GPUS.get(recipe) if hardware == "cuda" else None
    if message := on_gpus or EXPECTED_ERRORS[recipe].get(cell.engine):
        with pytest.raises((Failure, Refusal), match=message):
            train(*arguments, ranks=ranks)
    else:
        assert_matches_plain(train(*arguments, ranks=ranks), recipe, cell.tolerance)


@over(ranks=[2], keep=lambda cell: engines("bf16")(cell) and cell.engine != GEMINI)
def test_write_to_a_half_precision_working_copy_raises(train, cell, ranks):
    arguments = [*using(hazards.Teacher), *ARGUMENTS, *cell.overrides()]
    if cell.engine == "ddp":
        assert_matches_plain(train(*arguments, ranks=ranks), hazards.Teacher, cell.tolerance)
    else:
        with pytest.raises(Failure, match="writes to teacher"):
            train(*arguments, ranks=ranks)


@pytest.mark.parametrize("strategy", ["ddp", "colossalai"])
def test_batch_dependent_write_works_on_one_rank_and_raises_on_two(train, strategy):
    arguments = [*using(hazards.Renormed), *ARGUMENTS, f"strategy={strategy}"]
    assert_matches_plain(train(*arguments), hazards.Renormed, 1e-5)
    with pytest.raises(Failure, match=r"table\.weight, and the ranks wrote different values"):
        train(*arguments, ranks=2)


@pytest.mark.matrix(but=["fsdp*cpu", "colossalai2*cpu"])
@over(ranks=[2], keep=engines("32", "16"))
def test_unfreezing_a_parameter_mid_run_raises(train, cell, ranks):
    with pytest.raises(Failure, match="teacher were frozen when the run began"):
        train(*using(hazards.Unfrozen), *ARGUMENTS, *cell.overrides(), ranks=ranks)


@pytest.mark.cpu_only  # an array cannot share a GPU's memory
def test_numpy_view_of_a_gathered_weight_raises(train):
    with pytest.raises(Failure, match="a NumPy array shares the memory of a weight"):
        train(*using(hazards.Shared), *ARGUMENTS, "strategy=fsdp", ranks=2)


def test_ddp_warm_up_pass_leaves_the_weights_unchanged(train):
    warmed_up = [*ARGUMENTS, "strategy.find_unused_parameters=false"]
    assert_matches_plain(train(*using(hazards.Teacher), *warmed_up, ranks=3), hazards.Teacher, 1e-5)


@pytest.mark.slow
@pytest.mark.matrix
def test_write_in_compiled_code_gets_a_notice(train):
    """Inductor's gradients for this recipe are not those of eager torch, under any strategy."""
    run = train(*using(hazards.Teacher), *ARGUMENTS, "strategy=colossalai", "train.compile=true")
    assert "compiled code writes to teacher" in str(run.record["notices"])
    assert run.weights["teacher"].abs().min() > 0


@pytest.mark.matrix(but=["fsdp*cpu-Routed", "deepspeed3*cpu-Spectral", "colossalai2*cpu-Routed"])
@pytest.mark.parametrize("recipe", [hazards.Spectral, hazards.Routed, hazards.Encoder])
@over(ranks=[2], keep=engines("bf16"))
def test_weights_can_be_used_with_fp32_inputs_outside_autocast(train, cell, ranks, recipe):
    recompute = f"train.activation_checkpointing={recipe is hazards.Routed}"
    run = train(*using(recipe), *ARGUMENTS, *cell.overrides(), recompute, ranks=ranks)
    assert_matches_plain(run, recipe, cell.tolerance)


@over(ranks=[2], keep=lambda cell: engines("32", "16")(cell) and cell.engine in SHARD_WEIGHTS)
def test_ranks_that_all_gather_different_weights_raise(train, cell, ranks):
    with pytest.raises(Failure, match=r"rank 0 needs blocks\.0\.weight.* rank 1 needs blocks\.1"):
        train(
            *using(hazards.Swapped),
            *ARGUMENTS,
            "train.allow_split_dependence=true",
            *cell.overrides(),
            ranks=ranks,
        )


@pytest.mark.matrix(but=["fsdp*cpu", "gemini*cpu"])
@over(ranks=[3], keep=engines("32", "16"))
def test_ranks_may_call_the_model_unequally_often_in_evaluation(train, cell, ranks):
    arguments = [*using(hazards.Generating), *ARGUMENTS, *cell.overrides(), "train.eval_every=4"]
    assert_matches_plain(train(*arguments, ranks=ranks), hazards.Generating, cell.tolerance)


@pytest.mark.matrix(but=["fsdp*cpu"])
@over(ranks=[2], keep=engines("32", "16"))
def test_activation_checkpointing_of_a_stateful_block_is_bit_identical(train, cell, ranks):
    arguments = [*using(hazards.Recomputed), *ARGUMENTS, *cell.overrides()]
    run = train(*arguments, "train.activation_checkpointing=true", ranks=ranks)
    assert_identical(run.weights, train(*arguments, ranks=ranks).weights)


@pytest.mark.matrix(
    but=[
        "fsdp*cpu-Lora",
        "deepspeed3*cpu-Lora",
        "colossalai2*cpu-Spectral",
        "gemini*cpu-KeepsNormFixed",
    ]
)
@pytest.mark.parametrize("recipe", [hazards.Lora, hazards.Spectral, hazards.KeepsNormFixed])
@over(ranks=[2], keep=engines("bf16"))
def test_evaluating_saving_and_logging_leave_the_training_unchanged(train, cell, ranks, recipe):
    arguments = [*using(recipe), *ARGUMENTS, *cell.overrides()]
    if recipe is hazards.Lora and cell.engine in ("deepspeed3", GEMINI):
        with pytest.raises(Failure, match=r"(?s)blocks\.0\..*train\(\) or eval\(\)"):
            train(*arguments, ranks=ranks)
        return
    run = train(*arguments, "train.eval_every=1", "checkpoint.every=2", ranks=ranks)
    assert_identical(run.weights, train(*arguments, "train.log_every=99", ranks=ranks).weights)
    assert_matches_plain(run, recipe, cell.tolerance)


def test_writes_to_weights_during_evaluation_are_undone(train):
    arguments = [*using(hazards.Renormed), *ARGUMENTS]
    assert_identical(train(*arguments, "train.eval_every=1").weights, train(*arguments).weights)


@over(ranks=[2], keep=engines("32", "16"))
def test_buffer_that_training_registers_is_saved_and_resumed(train, cell, ranks):
    arguments = [*using(hazards.LateBuffer), *ARGUMENTS, *cell.overrides()]
    run = train(*arguments, ranks=ranks, resume=train(*arguments, ranks=ranks, stop_after=4))
    expected = plain_run(hazards.LateBuffer, SETTING)
    assert update_error(run.weights, expected.weights, expected.initial) < cell.tolerance
    assert run.weights["last.calls"] == 9 == float((run.path / "calls.txt").read_text())


@pytest.mark.matrix(but=["ddp*cpu", "deepspeed3*cpu"])
@over(ranks=[2], keep=engines("32", "16"))
def test_only_state_that_depends_on_the_batch_split_gets_notices(train, cell, ranks):
    assert not train(*using(hazards.Hazard), *ARGUMENTS, *cell.overrides(), ranks=ranks).record[
        "notices"
    ]
    run = train(*using(hazards.Stray), *ARGUMENTS, *cell.overrides(), ranks=ranks)
    untrained, learning, by_pass = run.record["notices"]
    assert untrained.startswith("the loss has a gradient for self.spread, which is never trained")
    assert learning.startswith("the buffer centre changes")
    assert by_pass.startswith("model.last.calls, model.unsaved, self.history changes in the loss")


def test_modules_in_eval_mode_stay_so_and_get_a_notice(train):
    run = train(*using(hazards.Pretrained), *ARGUMENTS, "train.eval_every=2")
    assert set(run.column("on")) == {0}
    assert "trainable modules in evaluation mode: blocks." in run.record["notices"][0]


@over(ranks=[2], keep=engines("32", "16"))
def test_model_that_the_config_builds_is_exported_whole(train, cell, ranks):
    layer = "{{_target_:torch.nn.Linear,in_features:{},out_features:{}}}"
    net = f"{{_target_:torch.nn.Sequential,_args_:[{layer.format(4, 5)},{layer.format(5, 2)}]}}"
    run = train(
        *using(hazards.Given), f"+recipe.net={net}", *ARGUMENTS, *cell.overrides(), ranks=ranks
    )
    assert_identical(torch.load(run.path / "whole.pt"), run.weights)


@pytest.mark.matrix(but=["fsdp*cpu-predict", "deepspeed3*cpu-score", "colossalai2*cpu-collate"])
@pytest.mark.parametrize("where", ["predict", "score", "collate"])
@over(ranks=[2], keep=engines("32", "16"))
def test_error_outside_the_update_loses_no_step(train, cell, ranks, where):
    arguments = [*using(hazards.Failing), *ARGUMENTS, *cell.overrides(), "train.eval_every=4"]
    arguments.append("checkpoint.keep_best=false")
    with pytest.raises(RuntimeError, match=f"ZeroDivisionError: in {where}"):
        train(*arguments, f"+recipe.where={where}", ranks=ranks)
    assert train.last.checkpoints == ["step-000004"]
    run = train(*arguments, ranks=ranks, resume=train.last)
    assert_matches_plain(run, hazards.Failing, cell.tolerance)
    assert len(run.column("eval_loss")) == 3


def test_autograd_in_evaluation_raises_after_the_checkpoint_is_saved(train):
    with pytest.raises(Failure, match=r"(?s)hazards\.py.*torch\.enable_grad\(\)"):
        train(*using(hazards.SlopeInEvaluation), *ARGUMENTS, ranks=2)
    assert train.last.checkpoints == ["step-000009"]


def test_code_that_runs_on_rank_zero_alone_may_use_collectives(train):
    run = train(*using(hazards.Scored), *ARGUMENTS, ranks=2)
    assert run.record["metrics"]["eval_rows"] == 5 and (run.path / "exported").exists()
