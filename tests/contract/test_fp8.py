"""precision=fp8, against a plain loop on a model that torchao has converted itself."""

import pytest
import torch

from launcher.base.errors import Unsupported
from tests import wide
from tests.hazards import using
from tests.support.cells import engines, over
from tests.support.plain import Setting, plain_run
from tests.support.results import assert_identical, update_error

pytestmark = pytest.mark.slow

SETTING = Setting(steps=6)
FP8 = [*using(wide.Wide), *SETTING.overrides(), "precision=fp8"]


class Converted(wide.Wide):
    def model(self):
        from torchao.float8 import Float8LinearConfig, convert_to_float8_training

        config = Float8LinearConfig.from_recipe_name("rowwise")
        object.__setattr__(config, "emulate", True)
        return convert_to_float8_training(
            super().model(),
            config=config,
            module_filter_fn=lambda _, name: name.endswith((".up", ".down")),
        )


def errors(run):
    """From plain PyTorch in fp8, and in fp32."""
    plain = (plain_run(Converted, SETTING), plain_run(wide.Wide, SETTING))
    return [update_error(run.weights, each.weights, each.initial) for each in plain]


@pytest.mark.matrix(but=["fsdp*cpu", "ddp*cuda", "gemini*cpu"])
@over(ranks=[2], keep=engines("bf16"))
def test_fp8_update_matches_torchao(train, cell, ranks, hardware):
    arguments = [*cell.overrides(), *FP8, "train.micro_batch_size=2"]
    if cell.strategy == "colossalai_gemini":
        with pytest.raises(Unsupported, match="cannot run precision=fp8"):
            train(*arguments, ranks=ranks)
        return
    run = train(*arguments, ranks=ranks)
    from_fp8, from_fp32 = errors(run)
    assert from_fp8 < from_fp32 < 1e-1
    assert from_fp32 > 2e-2, "bf16 alone is 5e-3 from fp32 here"
    odd, *emulated = sorted(run.record["notices"])
    assert "blocks.0.side, blocks.1.side stay in bf16" in odd
    assert ["fp8 is emulated" in notice for notice in emulated] == [True] * (hardware == "cpu")
    assert {tensor.dtype for tensor in run.weights.values()} == {torch.float32}


def test_fp8_resumes_exactly_and_works_with_tensor_parallelism(train):
    whole = train(*FP8)
    assert_identical(train(*FP8, resume=train(*FP8, stop_after=3)).weights, whole.weights)
    split = ["strategy=fsdp", "strategy.tensor_parallel=2", f"strategy.tensor_plan={wide.PLAN}"]
    assert max(errors(train(*FP8, *split, "train.activation_checkpointing=true", ranks=2))) < 1e-1


def test_fp8_layer_accepts_an_empty_input(train):
    assert max(errors(train(*FP8, "+recipe.between=nothing"))) < 1e-1


def test_fp8_is_refused_for_a_model_without_eligible_layers(train):
    with pytest.raises(Unsupported, match="and there are none"):
        train("recipe=line", "precision=fp8")
