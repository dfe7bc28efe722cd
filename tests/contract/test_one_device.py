"""Every cell on a single GPU, which is all that many machines have.

The other tests of these features need several ranks. The CPU takes one cell.
"""

import pytest

from launcher.base.errors import Unsupported
from tests import recipes
from tests.support.cells import Cell, one_of_each, over
from tests.support.plain import Setting, plain_run
from tests.support.results import assert_identical, update_error

pytestmark = pytest.mark.slow

ADAMW = Setting("adamw")


def on_one_device(keep=lambda cell: True):
    return over(ranks=[1], keep=lambda cell: cell == Cell("colossalai", "bf16", 2), on_gpus=keep)


def assert_matches_plain(run, cell, recipe, setting=ADAMW):
    expected = plain_run(recipe, setting)
    assert update_error(run.weights, expected.weights, expected.initial) < cell.tolerance


@pytest.mark.matrix(but=["deepspeed2-offload-16*cuda", "gemini-16*cuda", "fsdp-bf16-x1-cuda"])
@on_one_device()
def test_adamw_resumes_after_an_evaluation_with_or_without_offload(train, cell, ranks):
    # A stop in the evaluation of step 4 makes the resume evaluate straight after its restore.
    arguments = ["recipe=line", *ADAMW.overrides(), *cell.overrides(), "train.eval_every=4"]
    whole, stopped = train(*arguments), train(*arguments, stop_after=4)
    assert (stopped.checkpoints, stopped.column("eval_loss")) == (["step-000004"], [])
    run = train(*arguments, resume=stopped)
    assert_matches_plain(run, cell, recipes.Line)
    assert_identical(run.weights, whole.weights)
    assert run.column("eval_loss") == whole.column("eval_loss")


@pytest.mark.matrix(but=["fsdp*cuda", "colossalai2*cuda"])
@on_one_device(one_of_each("32", "bf16"))
def test_gpu_checkpoint_resumes_on_a_cpu(train, cell, ranks):
    arguments = ["recipe=tangle", *ADAMW.overrides()]
    stopped = train(*arguments, *cell.overrides(), stop_after=5)
    assert_matches_plain(train(*arguments, "hardware=cpu", resume=stopped), cell, recipes.Tangle)


@pytest.mark.matrix(but=["ddp"])
@on_one_device(one_of_each("16"))
def test_update_matches_plain_pytorch_with_loader_workers(train, cell, ranks):
    arguments = ["recipe=tangle", *ADAMW.overrides(), *cell.overrides(), "train.workers=2"]
    assert_matches_plain(train(*arguments, "train.micro_batch_size=2"), cell, recipes.Tangle)


@pytest.mark.matrix(but=["deepspeed3*cuda", "gemini*cuda"])
@on_one_device(one_of_each("32", "16"))
def test_meta_device_model_trains_as_on_a_cpu(train, cell, ranks):
    arguments = ["recipe=stack", "+recipe.meta=true", *Setting().overrides()]
    initial = train(*arguments, "hardware=cpu", "optimizer.lr=0").weights
    on_cpu = train(*arguments, "hardware=cpu").weights
    run = train(*arguments, *cell.overrides())
    assert update_error(run.weights, on_cpu, initial) < cell.tolerance


@pytest.mark.matrix
@on_one_device(one_of_each("bf16"))
def test_compile_on_one_device_matches_plain_pytorch_or_is_refused(train, cell, ranks):
    setting = Setting(batch_size=4)
    arguments = ["recipe=line", "recipe._target_=tests.recipes.Traced", "train.compile=true"]
    arguments += [*setting.overrides(), *cell.overrides()]
    if cell.engine in ("deepspeed3", "colossalai_gemini"):
        with pytest.raises(Unsupported, match=r"cannot run train\.compile=true"):
            train(*arguments)
        return
    run = train(*arguments)
    assert_matches_plain(run, cell, recipes.Line, setting)
    assert run.column("compiled") == [1] * 9
